"""The manifolds that a model's source declares its weights to lie on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, counted, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.library.weights import Declaration
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.transforms.lifting import array_of
from eshkol_port.manifolds import describe, from_value, stored_as
from eshkol_port.model import paths
from eshkol_port.protocols import Manifold


class Constraints:
    """A later declaration wins."""

    def __init__(self, declarations: Sequence[Declaration], weights: Mapping[str, Any]) -> None:
        self._declared = {
            path: declaration
            for declaration in declarations
            for path in (weights if declaration.manifold else ())
            if path == declaration.path or fnmatchcase(path, declaration.path)
        }

    def __bool__(self) -> bool:
        return bool(self._declared)

    def manifolds(self, weights: Mapping[str, Any]) -> dict[str, Manifold]:
        return self._each(from_value, weights)

    def _each(self, read: Callable[[Any], Any], weights: Mapping[str, Any]) -> dict[str, Any]:
        """A manifold may be a procedure of `p`, so that its curvature can be a weight."""
        found = {}
        for path, declaration in self._declared.items():
            try:
                value = machine.call(declaration.manifold)
                if isinstance(value, Procedure):
                    value = machine.call(value, paths.as_record(weights))
                site.span = declaration.span
                found[path] = read(value)
            except EshkolError as error:
                error.span = error.span or declaration.span
                raise
        return found

    def projected(self, weights: Mapping[str, Any], new: Sequence[str]) -> dict[str, Any]:
        """Return `weights`, with the `new` ones brought onto their manifolds."""
        manifolds = self.manifolds(weights) if self._declared.keys() & set(new) else {}
        return dict(weights) | {p: m.project(weights[p]) for p, m in manifolds.items() if p in new}

    def storable(self, weights: Mapping[str, Any], wide: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `wide` copies of `weights`, moved so that they round onto their manifolds."""
        moved = dict(wide)
        for path, manifold in self.manifolds(weights).items():
            if path in wide:
                with stored_as(weights[path].dtype):
                    moved[path] = manifold.project(wide[path])
        return moved

    def require_able_to_follow(
        self, weights: Mapping[str, Any], trained: Mapping[str, Any]
    ) -> None:
        """Refuse a weight that does not train, on a manifold that does."""

        def varies(value: Any) -> bool:
            return any(concrete(array_of(part)) is None for part in describe(value)[1])

        def check(unknown: Mapping[str, Any]) -> None:
            with jax.ensure_compile_time_eval():
                moving = self._each(varies, {**weights, **unknown})
            for path in moving:
                if moving[path] and path not in trained:
                    message = (
                        f"{path} does not train, but its manifold depends on a weight that does"
                    )
                    hint = f"train {path} too, or make the curvature constant"
                    raise EshkolError("weights", message, span=self._declared[path].span, hint=hint)

        if self._declared.keys() - trained.keys():
            jax.eval_shape(check, trained)

    def require_met(self, weights: Mapping[str, Any], code: str, hint: str) -> None:
        for path, manifold in self.manifolds(weights).items():
            if outside := int(np.sum(~np.asarray(manifold.contains(weights[path])))):
                message = f"{path} has {counted(outside, 'point')} off its manifold"
                raise EshkolError(code, message, span=self._declared[path].span, hint=hint)

    def notes(self, weights: Mapping[str, Any]) -> list[str]:
        counts = {
            path: int(np.sum(manifold.is_saturated(weights[path])))
            for path, manifold in self.manifolds(weights).items()
        }
        return [
            f"{path} has {counted(count, 'point')} held at the edge, where distances stop growing"
            for path, count in counts.items()
            if count
        ]
