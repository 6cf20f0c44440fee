import ctypes
from ctypes import c_char_p

import pytest

from support.header import (
    File,
)


@pytest.fixture(scope="module")
def library(compile_c):
    loaded = ctypes.CDLL(str(compile_c("header.c", shared=True)))
    loaded.write_file.restype = loaded.read_file.restype = c_char_p
    return loaded


@pytest.fixture
def file(library, tmp_path):
    return File(library, tmp_path / "w.safetensors")
