"""How a faulty file is refused."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError

from eshkol_lang.errors import EshkolError


class Unsound(Exception):
    """The message says which rule of the format is broken, and where."""


def invalid(path: Path, problem: str, hint: str = "export the model again") -> EshkolError:
    return EshkolError("invalid-model", f"{path}: {problem}", hint=hint)


def undecodable(path: Path, error: DecodeError | None = None) -> EshkolError:
    if "depth" in str(error).lower():
        return invalid(path, "its subgraphs or types nest more deeply than protobuf can read")
    return EshkolError(
        "file",
        f"{path} is not an ONNX model, or it is corrupt or cut short",
        hint="if it was downloaded, check its size and download it again",
    )


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Make one message of what our own checks or onnx-ir object to."""
    try:
        with quiet():
            yield
    except Unsound as fault:
        raise invalid(path, str(fault)[:300]) from None
    except (RuntimeError, ValueError) as error:  # onnx-ir wraps its errors in the first.
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        problem = " ".join(str(error).split())[:200]
        raise invalid(path, f"the graph is not valid: {problem}") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the libraries' warnings about faults that get a message of ours."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Ignoring unknown external data key")
            yield
    finally:
        logger.setLevel(level)
