"""Optimizers that keep their own state.

The state is tensors, which a step changes in place. So a compiled step carries it on.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import optax

from eshkol_lang import places
from eshkol_lang.data import NIL, List, Pair, Record, Symbol, Tensor, Vector, make_list
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, as_number, wrong_count
from eshkol_lang.library import elements
from eshkol_lang.library.kinds import is_exact
from eshkol_lang.syntax.writer import display, mention
from eshkol_lang.tensors import failures, tagged
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.lifting import array_of, is_real, like
from eshkol_lang.transforms.points import fitted, is_numeric, misfit, numbers_of, packed
from eshkol_lang.transforms.regions import as_one_op
from eshkol_optim import rules
from eshkol_port.manifolds import check_parameters, from_value, is_manifold, manifold_value
from eshkol_port.plugin import BuiltinModule

library = Library()

_TYPE = "Optimizer"
_NAMES = {"b1": "beta1", "b2": "beta2", "weight_decay": "weight decay"}
_NOTHING_ON_BALL = (
    "note: :curvature applies to none of these parameters, so all take flat steps; "
    "list the paths of the points in :on-ball, or give :on-ball '()"
)


def _in_range(name: str, value: Any) -> Any:
    """Return the array of an option."""
    if not is_real(value):
        raise EshkolError("wrong-type", f"an optimizer's {name} is a number, got {mention(value)}")
    rules.require_in_range({name: tagged.bare(array := array_of(value))})
    return array


def _optimizer(
    rule: str, rate: Any, curvature: Any, on_ball: Any, manifolds: Any, clip: Any, **options: Any
) -> Record:
    if not isinstance(rate, Procedure):
        _in_range("learning rate", rate)
    if clip is not False:
        _in_range("clip", clip)
    for name, value in options.items():
        if name != "faithful":
            _in_range(_NAMES.get(name, name), value)
    ball = curvature is not None and manifold_value("poincare", curvature)
    if ball:
        check_parameters(ball)
    elif on_ball not in (None, NIL):
        raise EshkolError("arity", ":on-ball needs a :curvature")
    fields = {"rule": Symbol(rule), "rate": rate, "clip": clip, "options": Record(options)}
    fields |= {"ball": ball, "on-ball": on_ball is not None and on_ball, "manifolds": manifolds}
    fields |= {"state": Vector([False])}
    return Record(fields, _TYPE, is_typed=True)


@library.define("make-riemannian-adam")
def _make_adam(
    learning_rate: Any,
    *,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    clip: Any = False,
    curvature: Any = None,
    on_ball: List | None = None,
    manifolds: Any = NIL,
    faithful: bool = False,
) -> Record:
    """Adam, for `optimizer-step`. The rate may be a procedure of the count of steps taken.

    `curvature` puts on the ball the paths in `on-ball`, or parameters that are a single point.
    `manifolds` is a list of `[path manifold]`, or a procedure from the parameters to one.
    """
    options = {"b1": beta1, "b2": beta2, "eps": eps, "weight_decay": weight_decay}
    return _optimizer(
        "adam", learning_rate, curvature, on_ball, manifolds, clip, **options, faithful=faithful
    )


@library.define("make-riemannian-sgd")
def _make_sgd(
    learning_rate: Any,
    *,
    momentum: Any = 0.0,
    weight_decay: Any = 0.0,
    clip: Any = False,
    curvature: Any = None,
    on_ball: List | None = None,
    manifolds: Any = NIL,
) -> Record:
    """Gradient descent, for `optimizer-step`, with options as `make-riemannian-adam` has them."""
    options = {"momentum": momentum, "weight_decay": weight_decay}
    return _optimizer("sgd", learning_rate, curvature, on_ball, manifolds, clip, **options)


def _is_one_point(params: Any) -> bool:
    return isinstance(params, Tensor) or numbers_of(params) is not None


def _declared(optimizer: Record, params: Any) -> list[tuple[str, Any]]:
    """Return each pattern of paths with its manifold."""
    ball, given = optimizer.fields["ball"], optimizer.fields["manifolds"]
    if isinstance(given, Procedure):
        given = machine.call(given, params)
    if is_manifold(given):
        return [("*", given)]
    pairs = (
        [list(pair) if isinstance(pair, Pair) else [] for pair in given]
        if isinstance(given, List)
        else [[]]
    )
    if any(len(pair) != 2 for pair in pairs):
        raise EshkolError(
            "wrong-type", f":manifolds needs a list of [path manifold], got {mention(given)}"
        )
    on_ball = ["*"] if ball and _is_one_point(params) else optimizer.fields["on-ball"] or []
    return [(display(path), manifold) for path, manifold in [*((p, ball) for p in on_ball), *pairs]]


def _like(leaf: Any, array: Any) -> Any:
    if is_numeric(leaf):
        return like(leaf, array)
    return trees.refill(leaf, is_numeric, map(as_number, array))


class _Step:
    """The parameters that have a gradient, as a list of arrays."""

    def __init__(self, optimizer: Record, params: Any, gradient: Any) -> None:
        self.optimizer, self.params = optimizer, params
        hollow = trees.tree_map(lambda x: 0 if self.is_leaf(x) else x, params, self.is_leaf)
        paths = [path for path, x in trees.named_leaves(hollow, "") if is_numeric(x)]
        self.leaves = list(zip(paths, trees.leaves(params, self.is_leaf), strict=True))
        slopes = trees.matched(
            params, self.is_leaf, gradient, lambda a, b: misfit("a step", mention(a), b)
        )
        self.moving = [n for n, slope in enumerate(slopes) if slope is not False]
        self._points = [array_of(self.leaves[n][1]) for n in self.moving]
        pairs = zip(self.moving, self._points, strict=True)
        self._slopes = [fitted("a step", slopes[n], x) for n, x in pairs]

    @property
    def points(self) -> list[Any]:
        return [*map(jnp.asarray, self._points)]

    @property
    def slopes(self) -> list[Any]:
        return [*map(jnp.asarray, self._slopes)]

    def is_leaf(self, x: Any) -> bool:
        """With a manifold, a list or vector of numbers is a point. Exact ones may be settings."""
        fields = self.optimizer.fields
        if (fields["ball"] or fields["manifolds"] is not NIL) and (numbers := numbers_of(x)):
            return x is self.params or not any(map(is_exact, numbers))
        return is_numeric(x)

    def rebuilt(self, points: Sequence[Any]) -> Any:
        moved = dict(zip(self.moving, points, strict=True))
        leaves = (_like(x, moved[n]) if n in moved else x for n, (_, x) in enumerate(self.leaves))
        return trees.refill(self.params, self.is_leaf, leaves)

    def manifolds(self, points: Sequence[Any]) -> list[Any]:
        paths = [path for path, _ in self.leaves]
        found: dict[str, Any] = {}
        for pattern, value in _declared(self.optimizer, self.rebuilt(points)):
            if not (matching := [path for path in paths if fnmatchcase(path, pattern)]):
                hint = f"the paths: {listing(paths)}"
                raise EshkolError("weights", f"no parameter matches {pattern}", hint=hint)
            found |= dict.fromkeys(matching, from_value(value))
        return [found.get(paths[n]) for n in self.moving]

    def transformation(self) -> optax.GradientTransformation:
        fields = self.optimizer.fields
        rate, clip = fields["rate"], fields["clip"]
        is_learned = isinstance(fields["manifolds"], Procedure)
        manifolds = self.manifolds if is_learned else self.manifolds(self.points)
        options = {
            n: x if isinstance(x, bool) else jnp.asarray(array_of(x))
            for n, x in fields["options"].fields.items()
        }

        def scheduled(count: Any) -> Any:
            value = machine.call(rate, as_number(count)) if isinstance(rate, Procedure) else rate
            return jnp.asarray(_in_range("learning rate", value))

        rule = getattr(rules, fields["rule"].name)(scheduled, manifolds, **options)
        return (
            optax.chain(rules.clip_by_global_norm(jnp.asarray(array_of(clip)), manifolds), rule)
            if clip is not False
            else rule
        )

    def note_unused_curvature(self) -> None:
        fields = self.optimizer.fields
        names_nothing = fields["on-ball"] is False and fields["manifolds"] is NIL
        if fields["ball"] and names_nothing and not _is_one_point(self.params):
            print(_NOTHING_ON_BALL, file=sys.stderr)

    def require_on_manifolds(self) -> None:
        for n, x, manifold in zip(
            self.moving, self.points, self.manifolds(self.points), strict=True
        ):
            if manifold is not None:
                message = (
                    f"{self.leaves[n][0] or 'the parameter'} is off its manifold: project it first"
                )
                failures.require(manifold.contains(x), jnp.zeros((), int), "weights", message)


@library.define("optimizer-step")
def step(optimizer: Record, params: Any, gradient: Any) -> Any:
    """`params`, which may be a tree, after one step against `gradient`. The optimizer advances."""
    if optimizer.name != _TYPE:
        raise EshkolError("wrong-type", f"a step needs an optimizer, got {mention(optimizer)}")
    if places.is_checking():
        trees.matched(params, is_numeric, gradient, lambda a, b: misfit("a step", mention(a), b))
        return params
    if current_handler() is not execute:
        raise places.stop("an optimizer takes a step in")
    taken, holder = _Step(optimizer, params, gradient), optimizer.fields["state"]
    if holder.items[0] is False:
        places.before_write(holder, "an optimizer's first step")
        blanks = as_one_op("optimizer-step", lambda: _first_state(taken))
        taken.note_unused_curvature()
        holder.items[0] = make_list([*map(Tensor, blanks)])
    return taken.rebuilt(as_one_op("optimizer-step", lambda: _moved(taken, [*holder.items[0]])))


def _first_state(taken: _Step) -> list[Any]:
    blanks = jax.tree.leaves(jax.eval_shape(taken.transformation().init, taken.points))
    taken.require_on_manifolds()
    return [jnp.zeros(x.shape, x.dtype) for x in blanks]


def _moved(taken: _Step, state: list[Tensor]) -> list[Any]:
    rule = taken.transformation()
    blanks, layout = jax.tree.flatten(jax.eval_shape(rule.init, taken.points))
    if [(x.shape, x.dtype) for x in blanks] != [(x.array.shape, x.array.dtype) for x in state]:
        raise EshkolError(
            "weights", "this optimizer was started on other parameters", hint="make another"
        )
    changes, after = rule.update(
        taken.slopes,
        jax.tree.unflatten(layout, [jnp.asarray(x.array) for x in state]),
        taken.points,
    )
    for tensor, array in zip(state, jax.tree.leaves(after), strict=True):
        elements.assign("an optimizer's step", tensor, array)
    return optax.apply_updates(taken.points, changes)


@library.define("riemannian-adam-step")
def _adam_step(optimizer: Any, params: Any, gradient: Any, *more: Any) -> Any:
    """As `optimizer-step`. Given `x g rate beta1 beta2 curvature`, it takes a first step."""
    if not more:
        return library["optimizer-step"].function(optimizer, params, gradient)
    if len(more) != 3:
        raise wrong_count("riemannian-adam-step", 3, 3, 3 + len(more))
    x, slope = (packed(numbers) if (numbers := numbers_of(v)) else v for v in (optimizer, params))
    return step(_make_adam(gradient, beta1=more[0], beta2=more[1], curvature=more[2]), x, slope)


module = BuiltinModule(values=library)
