"""Branches and loops that a tensor or a free size decides, in code that is being exported.

Code in tail position is explored as a tree. Its forks are `if`s, and each leaf returns a value or
calls an enclosing procedure again. A procedure that is called again is a loop. Its body maps the
leaves to "go on with these arguments" or "stop", and after the last turn the tree is walked once
more, without the leaves that go on, for the loop's result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from eshkol_lang import ops, places
from eshkol_lang.data import Box, Tensor, Values
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Step
from eshkol_lang.evaluator.procedures import Closure
from eshkol_lang.graph import control
from eshkol_lang.graph.control import Subgraph
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.graph.recorder import current_recorder, is_recording
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, concrete
from eshkol_lang.tensors.op import XLA
from eshkol_lang.transforms import joining, regions, trees
from eshkol_lang.transforms.regions import RETURN

Start = Callable[[Frame], Step]
Entered = Mapping[Closure, Sequence[Any]]
"""The enclosing procedures that call themselves, innermost first, with their present arguments."""

# Errors that a program raises on purpose. Any other may come from recording itself.
_RAISED = ("error", "raised", "loop")


@dataclass(frozen=True)
class Fork:
    test: Abstract
    sides: tuple[Start, Start]
    entered: Entered


@dataclass(frozen=True)
class _Leaf:
    """`end` is `RETURN`, or the procedure that is called with the values in `payload`."""

    end: Any
    payload: Any


class _Unreachable(Exception):
    """The loop has ended, so this path, which would go on with it, is not taken."""


@dataclass(frozen=True)
class _Walk:
    """`meaning` gives the value of a leaf. It knows the ends of the loops that are `running`."""

    meaning: Callable[[_Leaf], Any]
    running: tuple[Closure, ...] = ()

    def __call__(self, node: Fork | _Leaf) -> Any:
        if isinstance(node, _Leaf):
            if node.end is not RETURN and node.end not in self.running:
                raise places.stop("a loop that only some of its turns go on with stands in")
            return self.meaning(node)
        new = [procedure for procedure in node.entered if procedure not in self.running]
        ends = _ends(node) if new else ()
        if loops := [procedure for procedure in new if procedure in ends]:
            return _Loop(loops[-1], node.entered, self).result()
        first, second = (
            lambda side=side: self(_explore(side, node.entered)) for side in node.sides
        )
        return _choose(node.test, first, second)


def branch(test: Abstract, then: Start, otherwise: Start, entered: Entered, k: Frame) -> Step:
    """Return the next step of an `if` whose test is abstract."""
    fork = Fork(test, (then, otherwise), entered)
    if regions.loops_ending(k) is not None:
        return machine.give(fork, k)
    return machine.give(_Walk(lambda leaf: leaf.payload)(fork), k)


def _explore(start: Start, loops: Entered) -> Fork | _Leaf:
    """Run up to the first fork or leaf."""
    result = regions.run_inside(start, list(loops))
    if isinstance(result, regions.Ended):
        ((procedure, ending),) = result.ends.items()
        return _Leaf(procedure, ending.items[1])
    return result if isinstance(result, Fork) else _Leaf(RETURN, result)


@contextmanager
def _undone() -> Iterator[places.Trace]:
    """Undo afterwards the writes to older places, which are in the trace's journal."""
    journal: places.Journal = {}
    try:
        with regions.nested(), places.tracing("exported", journal=journal) as trace:
            yield trace
    finally:
        for place, contents in journal.items():
            place.restore(contents)


def _ends(node: Fork | _Leaf) -> set[Any]:
    if isinstance(node, _Leaf):
        return {node.end}
    return {end for side in node.sides for end in _ends_of(side, node.entered)}


def _ends_of(start: Start, entered: Entered) -> set[Any]:
    with Subgraph().recording(), _undone():
        try:
            return _ends(_explore(start, entered))
        except EshkolError as error:
            if error.code not in _RAISED:
                raise
            return set()


@dataclass(frozen=True)
class _Effect:
    """What some code gives, and what the older places that it wrote hold afterwards."""

    value: Any
    writes: Mapping[places.Place, Values]

    @staticmethod
    def of(run: Callable[[], Any]) -> _Effect:
        with _undone() as trace:
            value, written = run(), trace.journal or {}

            def stays(part: Any) -> bool:
                is_old = isinstance(part, places.Place) and part.born < trace.start
                return joining.is_leaf(part) or (is_old and part not in written)

            def copied(part: Any) -> Any:
                return Tensor(part.array) if type(part) is Tensor and not stays(part) else part

            writes = {place: Values(tuple(place.contents())) for place in written}
            return _Effect(trees.tree_map(copied, value, stays), writes)

    def tree(self, written: Sequence[places.Place]) -> Values:
        contents = (self.writes.get(p) or Values(tuple(p.contents())) for p in written)
        return Values((self.value, *contents))


def _perform(tree: Values, written: Sequence[places.Place]) -> Any:
    for place, contents in zip(written, tree.items[1:], strict=True):
        places.before_write(place, "an assignment")
        place.restore(contents.items)
    return tree.items[0]


def _choose(test: Abstract, *runs: Callable[[], Any]) -> Any:
    subgraphs, effects = [Subgraph() for _ in runs], []
    for position, (subgraph, run) in enumerate(zip(subgraphs, runs, strict=True)):
        try:
            with subgraph.recording():
                effects.append(_Effect.of(run))
        except (_Unreachable, EshkolError) as stop:
            if isinstance(stop, EshkolError):
                if stop.code not in _RAISED:
                    raise
                valid = test if position else ops.logical_not(test)
                current_recorder().check(valid, stop.message)
            return runs[1 - position]()
    written = list({**effects[0].writes, **effects[1].writes})
    results = [effect.tree(written) for effect in effects]
    pattern = joining.cover(*results)
    then, otherwise = (
        (subgraph, subgraph.run(joining.take, pattern, result))
        for subgraph, result in zip(subgraphs, results, strict=True)
    )
    return _perform(joining.fill(pattern, iter(_chosen(test, then, otherwise))), written)


def _chosen(test: Abstract, then: control.Side, otherwise: control.Side) -> list[Abstract]:
    sides = then, otherwise
    if any(subgraph.recorder.checks for subgraph, _ in sides):  # They need a result to hang on.
        passed, *results = control.branch(
            test, *((s, [control.truth(True), *xs]) for s, xs in sides)
        )
        current_recorder().check(passed, "a branch fails")
        return results
    is_logic = all(
        isinstance(x, Abstract) and x.dtype == dtypes.BOOL and type(x) is Abstract and not x.shape
        for _, values in sides
        for x in values
    )
    if is_logic and not any(subgraph.graph.nodes for subgraph, _ in sides):
        return [_either(test, a, b) for a, b in zip(then[1], otherwise[1], strict=True)]
    return control.branch(test, then, otherwise)


def _both(a: Abstract, b: Abstract) -> Abstract:
    for known, other in ((a, b), (b, a)):
        if (holds := concrete(known)) is not None:
            return other if holds else known
    return ops.logical_and(a, b)


def _either(test: Abstract, a: Abstract, b: Abstract) -> Abstract:
    """This is what `and` and `or` come to."""
    if (holds := concrete(b)) is not None and not holds:
        return _both(test, a)
    return ops.logical_or(_both(test, a), _both(ops.logical_not(test), b))


class _Wider(Exception):
    """A turn changes more than the loop's states hold so far."""


class _Loop:
    """It starts again from the arguments with which `procedure` was last entered."""

    def __init__(self, procedure: Closure, entered: Entered, outer: _Walk) -> None:
        self.procedure, self.outer = procedure, outer
        self.entered = {each: entered[each] for each in [*entered][[*entered].index(procedure) :]}
        self.running = (*outer.running, procedure)
        self.start = _Effect(Values(tuple(entered[procedure])), {})
        self.written: list[places.Place] = []
        self.pattern: Any = self.start.tree([])
        if procedure.code.plain_count < 0 or Box in map(type, entered[procedure]):
            raise places.stop("a loop whose own variables are optional or assigned stands in")

    def _enter(self, arguments: Values) -> Fork | _Leaf:
        with _undone() as trace:
            graph, known = current_recorder().graph, len(current_recorder().graph.nodes)
            node = _explore(lambda k: self.procedure.enter(arguments.items, k), self.entered)
            _refuse_draws(Graph(nodes=graph.nodes[known:]))
            if trace.journal:
                hint = "make the loop's test its first step, or carry the value in its variables"
                raise places.stop("a loop changes something before its test in", hint)
        return node

    def _test(self, node: Fork | _Leaf) -> tuple[Abstract, int | None]:
        """Return whether a turn may go on, and the side that does if the other never does."""
        if isinstance(node, Fork):
            # A later turn of an inner loop may go on with this one, though its first does not.
            leaving = {RETURN, *self.entered} - {self.procedure}
            goes_on = [not _ends_of(side, node.entered) <= leaving for side in node.sides]
            is_own = next(iter(node.entered)) is self.procedure
            if is_own and goes_on[0] != goes_on[1]:
                return (node.test, 0) if goes_on[0] else (ops.logical_not(node.test), 1)
        return control.truth(isinstance(node, Fork) or node.end is self.procedure), None

    def result(self) -> Any:
        going, _ = self._test(self._enter(self.start.value))
        while True:
            try:
                starts = joining.take(self.pattern, self.start.tree(self.written))
                states = {f"state_{position}": x for position, x in enumerate(starts)}
                last = control.loop(None, going, states, self._body)
                break
            except _Wider:
                continue

        def meaning(leaf: _Leaf) -> Any:
            if leaf.end is self.procedure:
                raise _Unreachable
            return self.outer.meaning(leaf)

        return _Walk(meaning, self.running)(self._enter(self._resume(last)))

    def _resume(self, states: Sequence[Abstract]) -> Values:
        return _perform(joining.fill(self.pattern, iter(states)), self.written)

    def _body(self, _: Any, states: list[Abstract]) -> tuple[Abstract, list[Any]]:
        effect = _Effect.of(lambda: self._turn(self._resume(states)))
        going, following = effect.value.items
        more = [place for place in effect.writes if place not in self.written]
        self.pattern = Values((*self.pattern.items, *self.start.tree(more).items[1:]))
        self.written += more
        tree, before = _Effect(following, effect.writes).tree(self.written), self.pattern
        self.pattern = joining.cover(before, tree)
        if more or self.pattern is not before:
            raise _Wider
        return going, joining.take(self.pattern, tree)

    def _turn(self, arguments: Values) -> Values:
        """Return whether there is another turn, and its arguments."""
        journal: places.Journal = {}
        exits: list[_Leaf] = []

        def meaning(leaf: _Leaf) -> Values:
            if leaf.end is self.procedure:
                return Values((True, leaf.payload))
            exits.append(leaf)
            for place, contents in journal.items():  # The walk for the result makes these writes.
                places.before_write(place, "an assignment")
                place.restore(contents)
            return Values((False, arguments))

        node = self._enter(arguments)
        if isinstance(node, Fork) and (side := self._test(node)[1]) is not None:
            start, entered = node.sides[side], node.entered
        else:
            start, entered = (lambda k: self.procedure.enter(arguments.items, k)), self.entered
        with places.tracing("exported", journal=journal):
            going, following = _Walk(meaning, self.running)(_explore(start, entered)).items
        going = control.truth(going)
        going = _both(going, self._test(self._enter(following))[0])
        if exits:
            _refuse_draws(current_recorder().graph)
        return Values((going, following))


def watch_for_failures() -> Callable[[], None] | None:
    """Return what to call on leaving an exception handler's body, if that is being recorded.

    A graph cannot handle an error, so it refuses a body that may fail when the graph runs.
    """
    if places.is_checking() or not (is_recording() or places.is_tracing("exported")):
        return None
    hint = "test for the fault with if, in place of guard"
    refusal = places.stop("a handler waits for an error that a tensor decides in", hint)
    refusal.span = site.span
    if not is_recording():  # It is under a gradient or a vmap, whose ops are recorded later.
        raise refusal
    recorder = current_recorder()
    nodes, checks, equations = recorder.graph.nodes, recorder.checks, recorder.graph.equations
    first, known = len(nodes), len(checks) + len(equations)

    def check() -> None:
        made = Graph(nodes=nodes[first:]).all_nodes()
        if len(checks) + len(equations) > known or any(map(_may_fail, made)):
            raise refusal

    return check


def _may_fail(node: Node) -> bool:
    """Of the core's ops, only those on integers or free sizes have values that they refuse."""
    has_integers = any(dtypes.is_integer(x.dtype) for _, x in node.call.tensors())
    has_sizes = any(map(sizes.has_size, node.call.arguments.values()))
    return has_integers or has_sizes or node.op is ops.ensure or node.op.module != XLA


def _refuse_draws(graph: Graph) -> None:
    """What leads up to a loop's end is computed twice, and must give the same both times."""
    if any(op.is_random for op in graph.ops()):
        raise places.stop("a random draw comes before a test that ends a loop in")
