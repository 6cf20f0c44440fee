"""The contract of an op, and of the modules and operators that are made of ops."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError, Source, listing
from eshkol_lang.evaluator.procedures import OpProcedure
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, type_of
from eshkol_lang.tensors.op import XLA, Call, Op, compute
from eshkol_lang.tensors.parameters import REQUIRED
from eshkol_port import registry
from eshkol_port.entries import FAULTS, described
from eshkol_port.testing.contracts import (
    Breach,
    are_close,
    contract,
    judging,
    require,
    require_right_gradient,
)

__tracebackhide__ = True

_SHAPE = 3, 4  # Not square, so that a rule which mixes up the axes is found out.

Example = Mapping[str, Any]


def check_module(name: str, examples: Mapping[str, Example | None] | None = None) -> None:
    """Check that the module loads, and each of its ops as `check_operator` does.

    `examples` has arguments by the name of an op, or None to leave that op out.
    """
    examples, plugins = examples or {}, registry.installed()
    with contract("module", name):
        Interpreter(plugins).exports_of(name, Source("<check>", "", library=True))
        values = plugins.eshkol_module(name).values
        named = {key: each.op for key, each in values.items() if isinstance(each, OpProcedure)}
        bare = [key for key, op in named.items() if not (op.doc or key.startswith("%"))]
        require(not bare, f"has no docstring, which is what help shows, for {listing(bare)}")
        ops = {op.name: op for op in named.values()}
        require(examples.keys() <= ops.keys(), f"has no op {listing(examples.keys() - ops.keys())}")
    for op in ops.values():
        if (example := examples.get(op.name, {})) is not None:
            with judging(f"the op {op.name}"):
                _check_op(op, example)


def check_operator(name: str, example: Example | None = None) -> None:
    """Check an op's rule against its result, its gradient, and that `jit` and `vmap` keep it.

    `example` has arguments by name. A tensor that it lacks is `[3 4]`, and drawn from a seed.
    """
    with contract("operator", name) as entry:
        require(isinstance(op := entry.load(), Op), "must be made with @op")
        _check_op(op, example or {})


def _check_op(op: Op, example: Example) -> None:
    if op.module != XLA:
        found = Interpreter(registry.installed()).builtin_names()
        require(op.module in found, f"says that it is in {op.module}, which is no module")
    try:
        call = op.bind(**_drawn(op) | dict(example))
        call.result_type()
    except EshkolError as error:
        raise Breach(f"needs an example that it takes: {error.message}") from error
    for dtype in dtypes.F32, dtypes.F64:
        call = call.with_tensors(
            [x.astype(dtype) if dtypes.is_float(x.dtype) else x for _, x in call.tensors()]
        )
        _check_rule(call)
    _check_free_size(call)
    _check_transformations(call)


def _drawn(op: Op) -> dict[str, Any]:
    """Floats lie from 0.1 to 0.9, where most functions are defined and smooth."""
    random, arrays = np.random.default_rng(0), {}
    for each in op.parameters.values():
        if each.kind and each.default is REQUIRED:
            x = random.uniform(0.1, 0.9, _SHAPE)
            kind = op.domain if each.kind == "array" else each.kind
            is_whole, is_mask = kind in ("index", "integers"), kind in ("mask", "booleans")
            arrays[each.name] = (3 * x).astype(int) if is_whole else x > 0.5 if is_mask else x
    return arrays


def _check_rule(call: Call) -> None:
    said, found = (
        listing(jax.tree.leaves(each))
        for each in (call.result_type(), jax.tree.map(type_of, compute(call)))
    )
    given = call.error("", "").label
    require(said == found, f"gives {found}, but its rule says {said}, where {given}")


def _check_free_size(call: Call) -> None:
    """`check` and `export` leave the batch free. The rule may object to that, but not fail."""
    free = sizes.variable("batch")
    abstract = call.map_tensors(
        lambda _, x: Abstract(x.dtype, (free, *x.shape[1:]) if x.ndim else ())
    )
    try:
        call.op.rule(**abstract.arguments)
    except (rules.Mismatch, EshkolError):
        pass
    except FAULTS as fault:
        raise Breach(f"has a rule that fails on a free size: {described(fault)}") from fault


def _check_transformations(call: Call) -> None:
    tensors = [x for _, x in call.tensors()]
    floats = {n: jnp.asarray(x) for n, x in enumerate(tensors) if dtypes.is_float(x.dtype)}

    def run(given: dict[int, Any]) -> Any:
        return compute(call.with_tensors([given.get(n, x) for n, x in enumerate(tensors)]))

    if not floats:
        return
    plain, other = run(floats), jax.tree.map(lambda x: 0.9 * x, floats)
    require(are_close(run(floats), plain, 0), "gives other results for the same arguments")
    require(are_close(jax.jit(run)(floats), plain), "gives other results when compiled")
    stacked = partial(jax.tree.map, lambda *xs: jnp.stack(xs))
    batched = jax.vmap(run)(stacked(floats, other))
    require(are_close(batched, stacked(plain, run(other))), "gives other results under vmap")

    def inexact(given: dict[int, Any]) -> list[Any]:
        return [y for y in jax.tree.leaves(run(given)) if dtypes.is_inexact(y.dtype)]

    if inexact(floats):
        require_right_gradient(inexact, floats)
