"""The fuzzer's seeds, and the inputs that once made it fail."""

import runpy
from pathlib import Path

import pytest

from eshkol_port import EshkolError

FUZZ = Path(__file__).parents[1] / "fuzz"
TARGETS = runpy.run_path(str(FUZZ / "targets.py"))["TARGETS"]
SEEDS = runpy.run_path(str(FUZZ / "seeds.py"))["SEEDS"]
FOUND = sorted(file for target in TARGETS for file in FUZZ.glob(f"found/{target}/*"))


def is_accepted(target, data):
    try:
        TARGETS[target](data)
    except EshkolError:
        return False
    return True


@pytest.mark.parametrize("target", TARGETS)
def test_the_fuzzer_starts_from_inputs_that_get_through_the_parser(target):
    accepted = [is_accepted(target, seed) for seed in SEEDS[target]()]
    assert 2 * sum(accepted) >= len(accepted) > 0


@pytest.mark.parametrize("file", FOUND, ids=lambda file: f"{file.parent.name}-{file.name}")
def test_an_input_that_once_failed_is_now_read_or_refused(file):
    try:
        TARGETS[file.parent.name](file.read_bytes())
    except Exception as error:
        assert isinstance(error, EshkolError)  # noqa: PT017  Either outcome is right.
