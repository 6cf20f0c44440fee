"""`procedure`, and what the function under it may ask of the language."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import places
from eshkol_lang.effects.tensor_ops import as_op
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import failures, tagged
from eshkol_lang.transforms import modes, tape
from eshkol_port.bridge.values import Callback, to_eshkol, to_python

_KINDS: dict[Any, tuple[Any, str]] = {
    Callback: (Callback, "a procedure"),
    jax.Array: (jax.Array, "a tensor"),
    bool: (bool, "#t or #f"),
    float: (Real, "a number"),
    int: (int, "an exact integer"),
    list: (list, "a list"),
    str: (str, "a symbol or a string"),
}


def procedure(name: str, *, on_tensors: bool = True) -> Callable[[Callable[..., Any]], Primitive]:
    """Define an Eshkol procedure by a pure Python function. Keyword-only parameters are options.

    One `on_tensors` gives arrays, alone or in lists and dicts, and JAX transforms it. Any other
    works on plain data. Simple annotations are checked, and `int` or `float` asks for a constant.
    """
    shown = name.removeprefix("%")

    def define(function: Callable[..., Any]) -> Primitive:
        signature, hints = inspect.signature(function), typing.get_type_hints(function)

        def computed(arguments: Any, options: Any) -> Any:
            bound = signature.bind(*arguments, **options)
            for parameter, value in bound.arguments.items():
                bound.arguments[parameter] = _read(shown, parameter, value, hints.get(parameter))
            return function(*bound.args, **bound.kwargs)

        def called(*arguments: Any, **options: Any) -> Any:
            if places.is_tracing(tape.PURPOSE):
                raise places.stop("JAX is needed in")
            if on_tensors and tagged.owners():
                run = partial(failures.collect, lambda: computed(arguments, options))
                result, failure = as_op(name, run)
                failures.report(failure)
                return to_eshkol(result)
            return to_eshkol(computed(arguments, options))

        called.__doc__, called.__module__ = function.__doc__, function.__module__
        called.__signature__, called.__annotations__ = signature, {}  # type: ignore[attr-defined]
        return Primitive(name, called)

    return define


def _read(name: str, parameter: str, given: Any, annotation: Any) -> Any:
    if isinstance(given, tuple):  # They are the rest of the arguments.
        return tuple(_read(name, parameter, each, annotation) for each in given)
    value = to_python(given, name)
    kind, noun = _KINDS.get(annotation, (object, ""))
    if annotation in (bool, float, int) and isinstance(value, jax.Array) and not value.ndim:
        if isinstance(value, jax.core.Tracer):
            raise places.needs_constant(f"the {parameter} of {name} is a variable of")
        value = value.item()
    if not isinstance(value, kind) or (annotation in (float, int) and isinstance(value, bool)):
        message = f"{name} needs {noun} as its {parameter.replace('_', '-')}, got {mention(given)}"
        raise EshkolError("wrong-type", message)
    return float(value) if annotation is float else value


def ensure(is_valid: Any, code: str, message: str) -> None:
    """Fail unless all of the array `is_valid` holds. Compiled code reports that when it returns."""
    failures.require(jnp.asarray(is_valid), jnp.zeros((), int), code, message)


def differentiations() -> tuple[str, ...]:
    """Return "forward" or "reverse" for each derivative that may be taken of the caller."""
    nested = ("reverse" if mode == "unknown" else mode for mode in modes.nested())
    return tuple(mode for mode in nested if mode != "training")
