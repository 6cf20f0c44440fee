"""Ops: each is defined once, and calling it is an effect.

A call's arguments are bound, given their dtypes, and passed to the current handler. The default
handler computes with JAX. Others check, record or change the call.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import limits
from eshkol_lang.data import Scalar
from eshkol_lang.effects import stack as handlers
from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures, rules, sizes, strings
from eshkol_lang.tensors.abstract import (
    MAX_RANK,
    Abstract,
    TensorType,
    check_size,
    is_constant,
    least_bytes,
    literal,
)
from eshkol_lang.tensors.containers import Container, full_type, join, with_free_sizes
from eshkol_lang.tensors.parameters import (
    REQUIRED,
    Array,
    Numbers,
    Operand,
    Parameter,
    Unfit,
    parameters_of,
)
from eshkol_lang.tuning.platforms import platform

Domain = Literal["anything", "numbers", "floats", "integers", "booleans"]
Rule = Callable[..., Any]

XLA = "eshkol/xla"
MOVE_THEM = "move them with to-device, or run it inside (with-handler (on-device …) …)"

# A constant this small is computed while tracing, so that it can still serve as a size.
_SMALL_CONSTANT = 64
_STEPS_PER_CALL = 4
_MOST_CHOICES = 20_000
_JOINING = ("concat", "stack", "pad", "tile")


class Op:
    """A tensor operation: its name, its JAX function, and a rule for the type of its result.

    `module` is what source must require to call it. An op that `is_foreign` runs outside XLA, in a
    precision of its own. One that `is_random` gives something new at each call.
    """

    is_foreign = is_random = False
    names: ClassVar[set[str]] = set()

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        rule: Rule,
        domain: Domain,
        fields: Mapping[str, str],
        takes_complex: bool = False,
        module: str = XLA,
    ) -> None:
        self.name, self.module = name, module
        Op.names.add(name)
        self.function = function
        self.rule = rule
        self.domain = domain
        self.fields = fields
        self.takes_complex = takes_complex or domain == "anything"
        self.parameters = {parameter.name: parameter for parameter in parameters_of(function)}
        self.doc = inspect.getdoc(function) or ""

    def __repr__(self) -> str:
        return f"#<op {self.name}>"

    def __call__(self, *positional: Any, **named: Any) -> Any:
        limits.spend_steps(_STEPS_PER_CALL)
        call = self.bind(*positional, **named)
        layer = handlers.top.get()
        return layer.intercept(call) if layer and layer.intercept else handled(call)

    def bind(self, *positional: Any, **named: Any) -> Call:
        given = dict(zip(self.parameters, positional, strict=False)) | named
        if len(positional) > len(self.parameters) or given.keys() - self.parameters.keys():
            raise TypeError(f"{self.name} takes {', '.join(self.parameters)}")
        arguments = {name: self._read(p, given) for name, p in self.parameters.items()}
        return Call(self, _with_dtypes(self, arguments))

    def _read(self, parameter: Parameter, given: Mapping[str, Any]) -> Any:
        value = given.get(parameter.name, parameter.default)
        if value is REQUIRED:
            spelled = f"a value for {'' if parameter.by_position else ':'}{parameter.keyword}"
            raise EshkolError("arity", f"{self.name} needs {spelled}")
        try:
            return parameter.convert(value)
        except Unfit:
            raise EshkolError(
                "wrong-type",
                f"{self.name} needs {parameter.expects} as its {parameter.keyword},"
                f" got {mention(value)}",
            ) from None


def op(
    name: str,
    *,
    rule: Rule = rules.elementwise,
    domain: Domain = "floats",
    fields: Mapping[str, str] | None = None,
    takes_complex: bool = False,
    module: str = XLA,
) -> Callable[[Callable[..., Any]], Op]:
    """Define an op from a JAX function, whose annotations are its schema.

    `rule` takes the same arguments by name, looks only at the tensors' `dtype` and `shape`, and
    returns the result's `TensorType`. `domain` limits the dtype that the `Array` arguments share;
    for "floats", integers become f32. `fields` maps the fields of a record of weights to the
    parameters that the record can stand in for. An op that `takes_complex` admits the complex
    dtypes besides its domain. `module` is the one that a port requires if it calls the op.
    """
    return lambda function: Op(name, function, rule, domain, fields or {}, takes_complex, module)


@dataclass(frozen=True, eq=False)
class Call:
    """An op with a value for each of its parameters."""

    op: Op
    arguments: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def tensors(self) -> Iterator[tuple[Parameter, Any]]:
        for name, value in self.arguments.items():
            if self.op.parameters[name].kind and value is not None:
                for tensor in value if isinstance(value, tuple) else (value,):
                    yield self.op.parameters[name], tensor

    def map_tensors(self, change: Callable[[Parameter, Any], Any]) -> Call:
        arguments = dict(self.arguments)
        for name, value in arguments.items():
            parameter = self.op.parameters[name]
            if parameter.kind and isinstance(value, tuple):
                arguments[name] = tuple(change(parameter, item) for item in value)
            elif parameter.kind and value is not None:
                arguments[name] = change(parameter, value)
        return Call(self.op, arguments)

    def with_tensors(self, arrays: Sequence[Any]) -> Call:
        """Return this call on other tensors, whose dtypes are settled anew."""
        supply = iter(arrays)
        arguments = self.map_tensors(lambda *_: next(supply)).arguments
        return Call(self.op, _with_dtypes(self.op, arguments))

    def result_type(self) -> Any:
        """Return what the op's rule says, or raise its objection with the operands' types."""
        try:
            if sizes.has_size(self.arguments.get("axis")):
                return _for_any_axes(self)
            result = self.op.rule(**self.arguments)
        except rules.Mismatch as objection:
            raise self.error("shape-mismatch", str(objection), objection.hint) from None
        for part in result if isinstance(result, list) else [result]:
            if isinstance(part, TensorType):
                self._check_size(part)
        return result

    def _check_size(self, result: TensorType) -> None:
        """A tensor that is there already may be of any size."""
        if len(result.shape) > MAX_RANK:
            raise self.error("shape-mismatch", f"would give more than {MAX_RANK} axes")
        if (size := least_bytes(result)) > limits.TENSOR.value and all(
            isinstance(x, Container) or least_bytes(x) < size for _, x in self.tensors()
        ):
            check_size(f"the result of {self.op.name}", result)

    def error(self, code: str, objection: str, hint: str | None = None) -> EshkolError:
        label = ", ".join(f"{p.keyword} is {full_type(tensor)}" for p, tensor in self.tensors())
        return EshkolError(code, f"{self.op.name} {objection}", hint=hint, label=label)


def _for_any_axes(call: Call) -> Any:
    """Return the type that covers every choice of the axes that are known only at run time."""
    is_list = isinstance(call["axis"], tuple)
    count = len(call["axis"]) if is_list else 1
    found, objection = None, rules.Mismatch("has too many axes")
    if math.comb(call["x"].ndim + count, count) > _MOST_CHOICES:
        raise objection
    for axes in itertools.combinations(range(call["x"].ndim + count), count):
        try:
            with rules.noting([], is_kept=False):
                arguments = call.arguments | {"axis": axes if is_list else axes[0]}
                found = join(found, call.op.rule(**arguments))
        except rules.Mismatch as error:
            objection = error
    if found is None:
        raise objection
    return with_free_sizes(found)


Handler = Callable[[Call], Any]


def execute(call: Call) -> Any:
    """Compute `call` with JAX. This is the default handler."""
    shape = getattr(call.result_type(), "shape", None)
    count = None if shape is None else sizes.product(shape)
    small = isinstance(count, int) and count <= _SMALL_CONSTANT
    if small and all(is_constant(tensor) for _, tensor in call.tensors()):
        with jax.ensure_compile_time_eval():
            return compute(call)
    return compute(call)


def compute(call: Call) -> Any:
    """Return what the op's JAX function gives, without asking its rule."""
    if any(tensor.dtype == dtypes.STRING for _, tensor in call.tensors()) and call.op.module == XLA:
        return _on_strings(call)
    if call.op.name in _JOINING and any(dtypes.width(x.dtype) == 2 for _, x in call.tensors()):
        return _on_bytes(call)
    arguments = call.map_tensors(
        lambda _, x: x if x.dtype == dtypes.STRING else jnp.asarray(x)
    ).arguments
    positional = [arguments.pop(p.name) for p in call.op.parameters.values() if p.by_position]
    try:
        return call.op.function(*positional, **arguments)
    except rules.Mismatch as objection:
        raise call.error("shape-mismatch", str(objection), objection.hint) from None
    except ValueError as error:
        if not is_about_devices(error):
            raise
        raise call.error("device", "needs its tensors on one device", MOVE_THEM) from None


def is_about_devices(error: Exception) -> bool:
    """JAX has no class for this error."""
    return "incompatible devices" in str(error)


def _on_bytes(call: Call) -> Any:
    """XLA ends the process on joining or padding integers of 2 bits."""
    result = compute(call.map_tensors(lambda _, x: x.astype(dtypes.carrier(x.dtype))))
    return result.astype(call.result_type().dtype)


def _on_strings(call: Call) -> Any:
    """JAX has no strings. It gets each one's place in their sorted order, in which "" is first."""
    if call.op is cast:
        return strings.converted(call["x"], call["dtype"])
    texts = [x.ravel() for _, x in call.tensors() if x.dtype == dtypes.STRING]
    table = np.unique(np.concatenate([np.array([""], dtypes.STRING), *texts]))
    result = compute(
        call.map_tensors(lambda _, x: strings.places_in(table, x) if x.dtype == table.dtype else x)
    )

    def decoded(array: Any, type_: TensorType) -> Any:
        return strings.at_places(table, array) if type_.dtype == table.dtype else array

    types = call.result_type()
    return list(map(decoded, result, types)) if isinstance(types, list) else decoded(result, types)


_handler: ContextVar[Handler] = ContextVar("handler", default=execute)


Observer = Callable[[Call, Any], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())

Wrapper = Callable[[Handler, Call], Any]

_wrapper: ContextVar[Wrapper | None] = ContextVar("wrapper", default=None)


def handled(call: Call) -> Any:
    """Return what the current handler makes of a call that no handler in Eshkol has kept."""
    if wrapper := _wrapper.get():
        with wrapping(None):
            result = wrapper(_handler.get(), call)
    else:
        result = _handler.get()(call)
    for observer in _observers.get():
        observer(call, result)
    return result


def is_observed() -> bool:
    return bool(_observers.get() or _wrapper.get())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show `observer` each call with its result. Unlike a handler, it changes nothing."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


@contextmanager
def wrapping(wrapper: Wrapper | None) -> Iterator[None]:
    """Have `wrapper` pass each call to the handler. It sees none that an op makes for itself."""
    token = _wrapper.set(wrapper)
    try:
        yield
    finally:
        _wrapper.reset(token)


def current_handler() -> Handler:
    return _handler.get()


def runs_on(kind: str) -> bool:
    """Return whether an op's JAX code is for that platform, and not for an export."""
    return current_handler() is execute and platform() == kind


@contextmanager
def handling(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


_ADMITS: dict[str, Callable[[dtypes.DType], bool]] = {
    "anything": lambda dtype: True,
    "numbers": lambda dtype: (
        dtype not in (dtypes.BOOL, dtypes.STRING) and not dtypes.is_complex(dtype)
    ),
    "floats": dtypes.is_float,
    "integers": dtypes.is_integer,
    "booleans": lambda dtype: dtype == dtypes.BOOL,
}
_DOMAIN_OF_KIND = {"index": "integers", "mask": "booleans", "operand": "anything"}


def _with_dtypes(op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
    call = Call(op, arguments)
    shared = _shared_dtype(call)

    def settle(parameter: Parameter, value: Any) -> Any:
        domain = _DOMAIN_OF_KIND.get(str(parameter.kind), op.domain)
        if parameter.kind == "operand" and not isinstance(value, Numbers):
            return value
        dtype = shared if parameter.kind == "array" else _dtype_of(value)
        if parameter.kind == "array" and dtypes.is_complex(dtype):
            if not op.takes_complex:
                message = f"{op.name} is not defined for complex numbers"
                raise EshkolError("dtype-mismatch", message, hint="take real, imag or abs first")
        elif not _ADMITS[domain](dtype):
            raise EshkolError(
                "dtype-mismatch",
                f"{op.name} needs {domain} as its {parameter.keyword}, got {dtypes.name_of(dtype)}",
                hint="convert it with cast",
            )
        return as_array(value, dtype)

    return call.map_tensors(settle).arguments


def _dtype_of(value: Any) -> dtypes.DType:
    return dtypes.in_effect(value.natural_dtype if isinstance(value, Numbers) else value.dtype)


def _shared_dtype(call: Call) -> dtypes.DType:
    """Return the dtype of a call's `Array` arguments: the tensors', if the numbers fit it."""
    operands = [value for parameter, value in call.tensors() if parameter.kind == "array"]
    of_tensors = [_dtype_of(v) for v in operands if not isinstance(v, Numbers)]
    of_numbers = {v.natural_dtype for v in operands if isinstance(v, Numbers)}
    if dtypes.STRING in of_tensors:
        if of_numbers or len(set(of_tensors)) > 1:
            raise EshkolError("dtype-mismatch", f"{call.op.name} cannot mix strings and numbers")
        return dtypes.STRING
    dtype = dtypes.common(call.op.name, of_tensors) if of_tensors else dtypes.BOOL
    needs_floats = of_numbers & {dtypes.F64, dtypes.C128} or call.op.domain == "floats"
    if needs_floats and not dtypes.is_inexact(dtype):
        only_numbers = all(isinstance(value, Numbers) for _, value in call.tensors())
        dtype = dtypes.F64 if only_numbers else dtypes.F32
    elif dtype == dtypes.BOOL and dtypes.I64 in of_numbers:
        dtype = dtypes.I64
    return dtypes.in_effect(dtypes.complex_of(dtype) if dtypes.C128 in of_numbers else dtype)


def as_array(value: Any, dtype: dtypes.DType) -> Any:
    """Return an array or `Numbers` as an array of `dtype`."""
    if not isinstance(value, Numbers):
        return value if value.dtype == dtype else cast(value, dtype)
    elements = value.elements
    kinds = {type(element) for element in elements.flat}
    if sizes.Size in kinds and value.natural_dtype == dtypes.I64:
        return as_array(literal(elements, dtypes.I64), dtype)
    if not any(issubclass(kind, Scalar | sizes.Size) for kind in kinds):
        return _constant(elements, dtype)
    if elements.ndim == 0:
        return as_array(_within_range(elements.item().array, dtype), dtype)
    rows = [as_array(Numbers(elements[i, ...]), dtype) for i in range(len(elements))]
    return stack(rows)


def _within_range(number: Any, dtype: dtypes.DType) -> Any:
    """Return a traced integer, having checked, as for a plain one, that `dtype` can hold it."""
    is_whole = dtypes.is_integer(number.dtype) and dtypes.is_integer(dtype)
    if is_whole and isinstance(number, jax.Array) and not np.can_cast(number.dtype, dtype):
        fits = (number.astype(dtype).astype(number.dtype) == number) & (
            (number >= 0) | (dtype.kind == "i")
        )
        failures.require(
            fits, number, "out-of-range", f"{{}} does not fit in {dtypes.name_of(dtype)}"
        )
    return number


def _constant(elements: np.ndarray, dtype: dtypes.DType) -> np.ndarray:
    try:
        if not dtypes.is_float(dtype):
            return np.array(elements.tolist(), dtype)
        with np.errstate(over="ignore"):
            return elements.astype(float).astype(dtype)
    except (OverflowError, TypeError, ValueError):
        raise EshkolError(
            "out-of-range",
            f"{mention(elements.tolist())} does not fit in {dtypes.name_of(dtype)}",
            hint="cast the tensor to a wider dtype",
        ) from None


def _converted(x: Abstract, dtype: dtypes.DType) -> TensorType:
    keeps_parts = dtypes.is_complex(dtype) or not dtypes.is_complex(x.dtype)
    rules.require(keeps_parts, "would drop the imaginary parts", "take real, imag or abs first")
    return TensorType(dtype, x.shape)


@op("cast", rule=_converted)
def cast(x: Operand, dtype: dtypes.DType, /) -> Any:
    """Convert `x` to `dtype`. A float becomes an integer by rounding towards zero."""
    return strings.converted(x, dtype) if dtype == dtypes.STRING else x.astype(dtype)


def _stacked(tensors: Sequence[Abstract], axis: int) -> TensorType:
    shape = rules.same_shape(tensors)
    axis = rules.axis(axis, len(shape) + 1)
    return TensorType(tensors[0].dtype, (*shape[:axis], len(tensors), *shape[axis:]))


@op("stack", rule=_stacked, domain="anything")
def stack(tensors: Sequence[Array], axis: int = 0, /) -> Array:
    """Join tensors of one shape along a new axis."""
    return jnp.stack(tensors, axis)
