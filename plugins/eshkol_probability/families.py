"""Families of distributions, by NumPyro. A family's parameters are in the order of its class."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import nbinom
from numpyro import distributions as classes
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from eshkol_port.plugin import EshkolError, ensure


class _Binomial(classes.BinomialProbs):
    """Its count is a float, as every parameter is."""

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jax.random.binomial(key, self.total_count, self.probs, self.shape(sample_shape))

    def log_prob(self, value: Array) -> Array:
        return jnp.where(value > self.total_count, -jnp.inf, super().log_prob(value))


class _NegativeBinomial(classes.NegativeBinomial2):
    def log_prob(self, value: Array) -> Array:
        """NumPyro's goes through JAX's `betaln`, which keeps only seven digits."""
        return nbinom.logpmf(value, self.concentration, self.rate / (1 + self.rate))


_FAMILIES = {
    "bernoulli-logits": classes.BernoulliLogits,
    "beta": classes.Beta,
    "binomial": _Binomial,
    "cauchy": classes.Cauchy,
    "dirichlet": classes.Dirichlet,
    "exponential": classes.Exponential,
    "gamma": classes.Gamma,
    "geometric": classes.GeometricProbs,
    "gumbel": classes.Gumbel,
    "half-cauchy": classes.HalfCauchy,
    "half-normal": classes.HalfNormal,
    "inverse-gamma": classes.InverseGamma,
    "laplace": classes.Laplace,
    "log-normal": classes.LogNormal,
    "logistic": classes.Logistic,
    "multivariate-normal": classes.MultivariateNormal,
    "negative-binomial": _NegativeBinomial,
    "poisson": classes.Poisson,
    "student-t": classes.StudentT,
}
_SUPPORTS = {
    "real": constraints.real,
    "positive": constraints.positive,
    "unit": constraints.unit_interval,
    "simplex": constraints.simplex,
}
_WANTED = {
    "Positive": "above 0",
    "UnitInterval": "from 0 to 1",
    "IntegerNonnegative": "a whole number from 0",
    "PositiveDefinite": "symmetric and positive definite",
}


@contextmanager
def _fitting(family: str, *arrays: Array) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError):
        shapes = ", ".join(str(list(x.shape)).replace(",", "") for x in arrays)
        raise EshkolError("shape-mismatch", f"the shapes {shapes} do not suit {family}") from None


def _made(family: str, parameters: Sequence[Array]) -> Any:
    with _fitting(family, *parameters):
        return _FAMILIES[family](*parameters, validate_args=False)


def _spread(family: str, shape: Sequence[int], parameters: Sequence[Array]) -> Any:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise EshkolError("wrong-type", "the shape of a draw must be a list of sizes")
    made = _made(family, parameters)
    with _fitting(f"{family}, for draws of {list(shape)}", *parameters):
        return made.expand(jnp.broadcast_shapes(tuple(shape), made.batch_shape))


def checked(family: str, parameters: Sequence[Array]) -> Sequence[Array]:
    _made(family, parameters)
    names = inspect.signature(_FAMILIES[family].__init__).parameters
    for position, (name, x) in enumerate(zip([*names][1:], parameters, strict=False), 1):
        rule = _FAMILIES[family].arg_constraints[name]
        kind = type(getattr(rule, "base_constraint", rule)).__name__.lstrip("_")
        message = f"parameter {position} of {family} must be {_WANTED.get(kind, 'finite')}"
        ensure(rule(x), "out-of-range", message)
    return parameters


def draw(family: str, key: Array, shape: Sequence[int], parameters: Sequence[Array]) -> Array:
    """Counts are floats too, as a draw of `bernoulli` is."""
    return _spread(family, shape, parameters).sample(key).astype(parameters[0].dtype)


def mean(family: str, shape: Sequence[int], parameters: Sequence[Array]) -> Array:
    found = _spread(family, shape, parameters).mean.astype(parameters[0].dtype)
    ensure(jnp.isfinite(found), "out-of-range", f"this {family} has no mean")
    return found


def log_density(family: str, x: Array, parameters: Sequence[Array]) -> Array:
    """It is taken in the widest float, since the logarithms of gamma functions cancel."""
    made = _made(family, [each.astype(float) for each in parameters])
    with _fitting(family, x, *parameters), warnings.catch_warnings(action="ignore"):
        if x.shape[x.ndim - made.event_dim :] != made.event_shape:
            raise ValueError
        found = made.log_prob(x.astype(float))
    is_given = ~jnp.isnan(x).any(tuple(range(-made.event_dim, 0)))
    at_an_end = jnp.isnan(found) & is_given  # There infinities meet.
    return jnp.where(at_an_end, -jnp.inf, found).astype(parameters[0].dtype)


def constrained(support: str, free: Array, parameters: Sequence[Array]) -> list[Array]:
    """Return the point of the support that `free` stands for, and the map's log-Jacobian."""
    rule = constraints.interval(*parameters) if support == "interval" else _SUPPORTS[support]
    x = (transform := biject_to(rule))(free)
    return [x.astype(free.dtype), transform.log_abs_det_jacobian(free, x).astype(free.dtype)]
