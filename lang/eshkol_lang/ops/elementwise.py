"""Arithmetic, comparison and logic, element by element. Operands broadcast from the last axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import as_written, error_function
from eshkol_lang.tensors import dtypes, failures, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import Domain, Op, Rule, op
from eshkol_lang.tensors.parameters import Array, Mask, Operand


def _unary(
    name: str,
    compute: Callable[[Array], Array],
    doc: str,
    domain: Domain = "floats",
    rule: Rule = rules.elementwise,
    takes_complex: bool = False,
) -> Op:
    def function(x: Array, /) -> Array:
        return compute(x)

    function.__doc__ = doc
    return op(name, rule=rule, domain=domain, takes_complex=takes_complex)(function)


def _binary(
    name: str,
    compute: Callable[[Array, Array], Array],
    doc: str,
    domain: Domain = "numbers",
    rule: Rule = rules.elementwise,
    takes_complex: bool = False,
) -> Op:
    def function(a: Array, b: Array, /) -> Array:
        return compute(a, b)

    function.__doc__ = doc
    return op(name, rule=rule, domain=domain, takes_complex=takes_complex)(function)


_analytic = partial(_unary, takes_complex=True)
_arithmetic = partial(_binary, takes_complex=True)


def _comparison(name: str, compute: Callable[[Array, Array], Array], relation: str) -> Op:
    domain: Domain = "anything" if name == "=" else "numbers"
    return _binary(name, compute, f"Whether `a` is {relation} `b`.", domain, rules.predicate)


def _dividing(compute: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def checked(a: Array, b: Array) -> Array:
        if dtypes.is_integer(b.dtype):
            failures.require(b != 0, b, "division-by-zero", "an integer tensor is divided by 0")
        return compute(*jnp.broadcast_arrays(a, b))

    return checked


def _kept(compute: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: as_written.kept(compute(*operands))


def _complement(x: Array) -> Array:
    """XLA has no `erfc` for float8."""
    return error_function.erfc(x.astype(dtypes.accumulator(x.dtype))).astype(x.dtype)


add = _arithmetic("+", _kept(jnp.add), "The sum.")
subtract = _arithmetic("-", _kept(jnp.subtract), "The difference.")
multiply = _arithmetic("*", _kept(jnp.multiply), "The product.")
divide = _arithmetic(
    "/", as_written.divide, "The ratio. For one in integers, see `quotient`.", "floats"
)
quotient = _binary("quotient", _dividing(lax.div), "`a / b` rounded towards zero.", "integers")
floor_quotient = _binary(
    "floor-quotient", _dividing(jnp.floor_divide), "`a / b` rounded down.", "integers"
)
remainder = _binary("remainder", _dividing(lax.rem), "The remainder, with the sign of `a`.")
modulo = _binary("modulo", _dividing(jnp.mod), "The remainder, with the sign of `b`.")
maximum = _binary("max", jnp.maximum, "The greater. At a tie each gets half the gradient.")
minimum = _binary("min", jnp.minimum, "The lesser. At a tie each gets half the gradient.")

equal = _comparison("=", jnp.equal, "equal to")
less = _comparison("<", jnp.less, "less than")
greater = _comparison(">", jnp.greater, "greater than")
less_equal = _comparison("<=", jnp.less_equal, "at most")
greater_equal = _comparison(">=", jnp.greater_equal, "at least")
is_nan = _unary("nan?", jnp.isnan, "Whether `x` is not a number.", rule=rules.predicate)
is_infinite = _unary("infinite?", jnp.isinf, "Whether `x` is infinite.", rule=rules.predicate)

logical_and = _binary("logical-and", jnp.logical_and, "Whether both hold.", "booleans")
logical_or = _binary("logical-or", jnp.logical_or, "Whether either holds.", "booleans")
logical_xor = _binary("logical-xor", jnp.logical_xor, "Whether just one holds.", "booleans")
logical_not = _unary("logical-not", jnp.logical_not, "Whether `x` does not hold.", "booleans")

negate = _analytic("negate", jnp.negative, "`x` with the other sign.", "numbers")
sign = _unary("sign", jnp.sign, "-1, 0 or 1.", "numbers")
floor = _unary("floor", jnp.floor, "`x` rounded down.", "numbers")
ceiling = _unary("ceiling", jnp.ceil, "`x` rounded up.", "numbers")
round_ = _unary("round", jnp.round, "The nearest integer; a tie goes to the even one.", "numbers")
square = _analytic("square", jnp.square, "`x` times itself.", "numbers")
sqrt = _analytic(
    "sqrt", _kept(jnp.sqrt), "The square root. Its slope at 0 is infinite; see `norm`."
)
exp = _analytic("exp", _kept(jnp.exp), "The exponential.")
log = _analytic("log", jnp.log, "The natural logarithm.")
rsqrt = _analytic("rsqrt", lax.rsqrt, "The reciprocal of the square root.")
expm1 = _analytic("expm1", jnp.expm1, "`exp(x) - 1`, accurate near 0.")
log1p = _analytic("log1p", jnp.log1p, "`log(1 + x)`, accurate near 0.")
erf = _unary("erf", error_function.erf, "The error function.")
erfc = _unary("erfc", _complement, "`1 - erf(x)`, accurate for large `x`.")
erfinv = _unary("erfinv", lax.erf_inv, "The inverse of the error function.")
lgamma = _unary("lgamma", lax.lgamma, "The logarithm of the gamma function's magnitude.")
digamma = _unary("digamma", lax.digamma, "The derivative of `lgamma`.")
sin = _analytic("sin", jnp.sin, "The sine.")
cos = _analytic("cos", jnp.cos, "The cosine.")
tan = _analytic("tan", jnp.tan, "The tangent.")
asin = _analytic("asin", jnp.arcsin, "The inverse sine.")
acos = _analytic("acos", jnp.arccos, "The inverse cosine.")
atan = _analytic("atan", jnp.arctan, "The inverse tangent.")
sinh = _analytic("sinh", jnp.sinh, "The hyperbolic sine.")
cosh = _analytic("cosh", jnp.cosh, "The hyperbolic cosine.")
tanh = _analytic("tanh", jnp.tanh, "The hyperbolic tangent.")
asinh = _analytic("asinh", jnp.arcsinh, "The inverse hyperbolic sine.")
acosh = _analytic("acosh", jnp.arccosh, "The inverse hyperbolic cosine.")
atanh = _analytic("atanh", jnp.arctanh, "The inverse hyperbolic tangent.")
stop_gradient = _unary(
    "stop-gradient", lambda x: jnp.asarray(lax.stop_gradient(x)), "`x` as a constant.", "anything"
)


def _in_parts(x: Abstract) -> TensorType:
    return TensorType(dtypes.part_of(x.dtype), x.shape)


real = _analytic("real", jnp.real, "The real part.", "numbers", _in_parts)
imag = _analytic("imag", jnp.imag, "The imaginary part.", "numbers", _in_parts)
conj = _analytic("conj", jnp.conj, "The complex conjugate.", "numbers")


def _from_parts(real: Abstract, imag: Abstract) -> TensorType:
    return TensorType(dtypes.complex_of(real.dtype), rules.broadcast(real.shape, imag.shape))


@op("complex", rule=_from_parts)
def complex_(real: Array, imag: Array, /) -> Array:
    """The complex numbers that have these parts."""
    part = dtypes.accumulator(real.dtype)
    return lax.complex(*jnp.broadcast_arrays(real.astype(part), imag.astype(part)))


@jax.custom_jvp
def _absolute(x: Array) -> Array:
    return jnp.abs(x)


_absolute.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))


@op("abs", rule=_in_parts, domain="numbers", takes_complex=True)
def absolute(x: Array, /) -> Array:
    """The magnitude. Its slope at 0 is 0."""
    return _absolute(x) if dtypes.is_float(x.dtype) else jnp.abs(x)


@op("expt", domain="numbers", takes_complex=True)
def power(base: Array, exponent: Array, /) -> Array:
    """`base` to the power `exponent`."""
    if dtypes.is_integer(base.dtype):
        message = "an integer tensor is raised to the negative power {}"
        failures.require(exponent >= 0, exponent, "out-of-range", message)
    return as_written.kept(jnp.power(base, exponent))


@op("where", domain="anything")
def where(test: Mask, then: Array, otherwise: Array, /) -> Array:
    """`then` where `test` holds, and `otherwise` elsewhere. Both are differentiated everywhere."""
    return jnp.where(test, then, otherwise)


@op("clip", domain="numbers")
def clip(x: Array, low: Array | None = None, high: Array | None = None, /) -> Array:
    """`x` raised to `low` and then lowered to `high`. `#f` leaves a side open.

    The gradient passes at the bounds themselves.
    """
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _ensured(x: Abstract, valid: Abstract, message: str) -> TensorType:
    rules.stretches_to(valid, x.shape, "test")
    return type_of(x)


@op("ensure", rule=_ensured)
def ensure(x: Operand, valid: Mask, message: str, /) -> Array:
    """`x`, after a check that all of `valid` holds, which compiled code makes too.

    The first invalid element of `x`, as an integer, takes the place of `{}` in the message.
    """
    if valid.ndim or "{}" in message:
        failures.require(jnp.broadcast_to(valid, x.shape), x, "invalid-value", message)
    else:  # A test of sizes is known at once, and what follows may not even trace if it fails.
        with jax.ensure_compile_time_eval():
            failures.require(valid, jnp.zeros((), int), "invalid-value", message)
    return x
