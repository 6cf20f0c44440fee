"""Each custom rule against differences of its function, at the arguments that it really gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import modes, rules, trees
from eshkol_lang.transforms.lifting import array_of, is_real
from eshkol_port.verification.differences import Differences, Scheme, random_factors
from eshkol_port.verification.report import Check, Fault, fault_at
from eshkol_port.verification.runs import Runs, parted
from eshkol_port.verification.trace import Trace, ancestors

_CALLS_OF_EACH = 3
_ORDER = "fail", "pass", "not checked"


def check_rules(
    runs: Runs, case: str, scheme: Scheme, random: np.random.Generator
) -> Iterator[tuple[Check, Fault | None]]:
    """Yield, for each rule and argument, the most telling of the checks of its first calls."""
    with rules.noting() as calls:
        trace = Trace(runs.model, parted(runs.given)[1], widened=True)
    counts: Counter[Any] = Counter()
    found: dict[Any, list[tuple[Check, rules.Use]]] = {}
    for use in calls:
        counts[place := (use.procedure.name, use.span)] += 1
        if counts[place] <= _CALLS_OF_EACH:
            with dtypes.widened():
                for check in _check_use(use, _varied(use, trace, runs), case, scheme, random):
                    found.setdefault((place, check.name), []).append((check, use))
    for each in found.values():
        check, use = min(each, key=lambda pair: _ORDER.index(pair[0].status))
        summary = f"The rule of {use.procedure.name} is not the gradient of that function"
        if check.status == "fail" and use.span:
            yield check, fault_at(use.span, "gradient", summary, error=check.error)
        else:
            yield check, None


def _varied(use: rules.Use, trace: Trace, runs: Runs) -> dict[tuple[int, int], Tensor]:
    """Return the tensors that a gradient must flow back to, by argument and by leaf."""
    found = {}
    for number, argument in enumerate(use.arguments, 1):
        for position, leaf in enumerate(trees.leaves(argument, lambda x: isinstance(x, Tensor))):
            step = trace.step_of(leaf.array)
            if step and is_real(leaf) and any(each.key in runs.keys for each in ancestors([step])):
                found[number, position] = leaf
    return found


def _check_use(
    use: rules.Use,
    varied: Mapping[Any, Tensor],
    case: str,
    scheme: Scheme,
    random: np.random.Generator,
) -> Iterator[Check]:
    def results(procedure: Any, point: Mapping[Any, Any]) -> dict[int, Any]:
        moved = {id(leaf): Tensor(point[key]) for key, leaf in varied.items()}
        arguments = trees.tree_map(lambda x: moved.get(id(x), x), use.arguments)
        return dict(
            enumerate(map(array_of, trees.leaves(machine.call(procedure, *arguments), is_real)))
        )

    def values(point: Mapping[Any, Any]) -> dict[int, np.ndarray]:
        return {n: np.asarray(y) for n, y in results(use.procedure, point).items()}

    def gradients(factors: Any, point: Mapping[Any, Any]) -> Any:
        with modes.differentiating("reverse"):
            return jax.vjp(partial(results, use.with_rule), point)[1](factors)[0]

    name, point = use.procedure.name, {key: leaf.array for key, leaf in varied.items()}
    if not point:
        note = "no gradient was seen to reach it"
        yield Check("rule", name, case, "not checked", note=note, method="differences")
        return
    try:
        factors = random_factors(values(point), random)
        slopes = partial(gradients, factors)
        differences = Differences(values, slopes, point, factors, scheme, random)
        for key, gradient in slopes(point).items():
            check = partial(Check, "rule", f"{name}, argument {key[0]}", case, method="differences")
            is_finite = np.isfinite(gradient).all()
            yield (
                differences.judge(check, key, gradient)
                if is_finite
                else check("fail", note="it is not finite")
            )
    except EshkolError as error:
        yield Check("rule", name, case, "fail", note=error.message, method="differences")
