import ctypes
import shutil
import subprocess
from ctypes import c_int

import pytest

from support.header import (
    HEADER,
)


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_a_cpp_library_exports_the_abi_version(tmp_path):
    source = f'#include "{HEADER}"\nESHKOL_LIBRARY;\n'
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC", "-fvisibility=hidden"]
    command = ["c++", "-std=c++11", *flags, "-x", "c++", "-", "-o", tmp_path / "cpp.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert c_int.in_dll(ctypes.CDLL(str(tmp_path / "cpp.so")), "eshkol_abi_version").value == 1
