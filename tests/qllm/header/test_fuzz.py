"""The fuzzer's target in C, on its seeds and on the inputs that once made it fail."""

import ctypes
import runpy
from pathlib import Path

FUZZ = Path(__file__).parents[3] / "fuzz"


def test_the_seeds_get_through_the_parser_and_no_stored_input_aborts(
    compile_c, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    target = ctypes.CDLL(str(compile_c(FUZZ / "header.c", shared=True)))
    target.is_accepted.restype = ctypes.c_bool
    for seed in runpy.run_path(str(FUZZ / "seeds.py"))["SEEDS"]["header"]():
        assert target.is_accepted(seed, ctypes.c_size_t(len(seed)))
        assert not target.is_accepted(seed, ctypes.c_size_t(len(seed) - 1))
    for data in map(Path.read_bytes, FUZZ.glob("found/header/*")):
        target.LLVMFuzzerTestOneInput(data, ctypes.c_size_t(len(data)))
