"""What the checks of plugins share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.test_util import check_grads

from eshkol_lang.errors import EshkolError
from eshkol_port import registry
from eshkol_port.entries import FAULTS, Entry, described

__tracebackhide__ = True


class Breach(AssertionError):
    """An objection, worded to follow the name of what is checked."""


def require(condition: object, objection: str) -> None:
    if not condition:
        raise Breach(objection)


@contextmanager
def judging(subject: str) -> Iterator[None]:
    """Run in 64 bits, as the commands do, and lay whatever goes wrong to `subject`."""
    try:
        with jax.enable_x64(True):
            yield
    except Breach as breach:
        raise AssertionError(f"{subject} {breach}") from breach.__cause__
    except EshkolError as error:
        raise AssertionError(f"{subject} fails:\n{error}") from error
    except FAULTS as fault:
        raise AssertionError(f"{subject} fails: {described(fault)}") from fault


@contextmanager
def contract(kind: str, name: str) -> Iterator[Entry]:
    with judging(f"the {kind} {name}"):
        yield registry.installed().find(kind, name)


def is_refused(attempt: Callable[[], object], subject: str) -> bool:
    """Return whether `attempt` raises `EshkolError`. Any other is a traceback to a user."""
    try:
        attempt()
    except EshkolError:
        return True
    except FAULTS as fault:
        raise Breach(f"must raise EshkolError for {subject}, not {described(fault)}") from fault
    return False


def are_close(found: Any, wanted: Any, tolerance: float = 1e-7) -> bool:
    """Return whether two trees of arrays have the same layout, and nearly the same elements."""

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or not jax.dtypes.issubdtype(a.dtype, np.inexact):
            return np.array_equal(a, b)
        return np.allclose(a.astype(complex), b.astype(complex), tolerance, tolerance, True)

    these, those = (
        {at: np.asarray(x) for at, x in jax.tree.leaves_with_path(each)} for each in (found, wanted)
    )
    return these.keys() == those.keys() and all(agree(these[at], those[at]) for at in these)


def require_right_gradient(function: Callable[..., Any], *arrays: Any) -> None:
    """`arrays` are float64, in which finite differences are good to many digits."""
    try:
        check_grads(function, arrays, order=1, modes=["rev"], eps=1e-6)
    except AssertionError as fault:
        raise Breach("has a gradient that differs from its finite differences") from fault
