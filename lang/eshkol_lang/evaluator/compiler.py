"""The core language to Python closures.

An environment is a list: the enclosing one, then this frame's variables. Code that cannot call
an Eshkol procedure also gets a `value` function, which skips the machine.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, singledispatch
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Box, Tensor, Unknown
from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.branching import Truth, verdict
from eshkol_lang.evaluator.counting import Counter, counters
from eshkol_lang.evaluator.machine import DATA, DEPTH, ENV, PARENT, RESUME, Frame, Step, apply
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Closure, Primitive
from eshkol_lang.evaluator.scope import UNSET, Cell, Local
from eshkol_lang.graph.recorder import is_recording
from eshkol_lang.transforms import control_flow, recorded_flow

Env = Any
Value = Callable[[Env], Any]


@dataclass(frozen=True)
class Code:
    """`span` is set for a call, so that a frame which waits for it can say which."""

    run: Callable[[Env, Frame], Step]
    value: Value | None = None
    span: Span | None = None


@dataclass
class Layout:
    """Where a frame keeps its variables.

    A function's also learns what it `captures`, has the `name` that its definition binds, and
    `recurs` if it calls itself by that.
    """

    parent: Layout | None
    slots: dict[Local, int]
    captures: dict[Local | Cell, Value] | None = None
    name: Local | Cell | None = None
    recurs: bool = False

    @staticmethod
    def of(variables: Sequence[Local], parent: Layout | None) -> Layout:
        return Layout(parent, {variable: slot for slot, variable in enumerate(variables, 1)})


def evaluate(node: Node, k: Frame) -> Step:
    """Return the first step of a module's form."""
    return _compile(node, None).run, None, k


def _direct(value: Value) -> Code:
    return Code(lambda env, k: (k[RESUME], value(env), k), value)


def _in_user_code(span: Span | None) -> Span | None:
    return None if span is None or span.source.library else span


def _then(code: Code, proceed: Callable[[Any, Env, Frame], Step]) -> Code:
    """Return code that evaluates `code` and goes on with `proceed(value, env, k)`."""
    run, value, span = code.run, code.value, code.span
    if value is not None:
        return Code(lambda env, k: proceed(value(env), env, k))

    def resume(result: Any, frame: Frame) -> Step:
        return proceed(result, frame[ENV], frame[PARENT])

    return Code(lambda env, k: run(env, (resume, k, k[DEPTH] + 1, span, env, None)))


@singledispatch
def _compile(node: Node, layout: Layout | None) -> Code:
    raise TypeError(node)


@_compile.register
def _constant(node: nodes.Constant, layout: Layout | None) -> Code:
    value = node.value
    return _direct(lambda env: value)


def _address(variable: Local, layout: Layout | None) -> tuple[int, int]:
    depth = 0
    while layout is not None and variable not in layout.slots:
        layout, depth = layout.parent, depth + 1
    assert layout is not None
    return depth, layout.slots[variable]


def _slot_reader(depth: int, slot: int) -> Value:
    def far(env: Env) -> Any:
        for _ in range(depth):
            env = env[0]
        return env[slot]

    near: list[Value] = [
        lambda env: env[slot],
        lambda env: env[0][slot],
        lambda env: env[0][0][slot],
        lambda env: env[0][0][0][slot],
    ]
    return near[depth] if depth < len(near) else far


def _holder(variable: Local | Cell, layout: Layout | None) -> Value:
    """Return what fetches the variable's cell, box or value, and tell the functions on the way."""
    outer = layout
    while outer is not None and variable not in outer.slots:
        if outer.captures is not None and variable not in outer.captures:
            outer.captures[variable] = _holder(variable, outer.parent)
        outer = outer.parent
    if isinstance(variable, Cell):
        return lambda env: variable
    return _slot_reader(*_address(variable, layout))


@_compile.register
def _read(node: nodes.Read, layout: Layout | None) -> Code:
    variable, span = node.variable, node.span
    fetch = _holder(variable, layout)
    if isinstance(variable, Cell):
        cell = variable

        def of_module(env: Env) -> Any:
            if cell.value is UNSET:
                raise cell.module.interpreter.undefined(cell, span)
            return cell.value

        return _direct(of_module)
    read: Value = (lambda env: fetch(env).value) if variable.assigned else fetch

    def checked(env: Env) -> Any:
        if (value := read(env)) is UNSET:
            message = f"{variable.name} is used before its definition has run"
            raise EshkolError("undefined", message, span=span)
        return value

    return _direct(checked if variable.may_be_unset else read)


def _storer(node: nodes.Write, layout: Layout | None) -> Callable[[Any, Env], Any]:
    variable, span = node.variable, _in_user_code(node.span)
    fetch = _holder(variable, layout)
    if isinstance(variable, Local) and not variable.assigned:
        _, slot = _address(variable, layout)  # A definition stands directly in its block.
        return lambda value, env: env.__setitem__(slot, value)

    def store(value: Any, env: Env) -> None:
        holder = fetch(env)
        if isinstance(holder, Cell) and holder.value is UNSET and not node.defines:
            raise holder.module.interpreter.undefined(holder, span)
        site.span = span or site.span
        places.before_write(holder, "set!")
        holder.value = value

    return store


@_compile.register
def _write(node: nodes.Write, layout: Layout | None) -> Code:
    store = _storer(node, layout)
    if node.defines and isinstance(node.value, nodes.Function):
        code = _function(node.value, layout, node.variable)
    else:
        code = _compile(node.value, layout)
    if (compute := code.value) is not None:
        return _direct(lambda env: store(compute(env), env))
    return _then(code, lambda value, env, k: (k[RESUME], store(value, env), k))


def _named_layouts(layout: Layout | None) -> Iterator[tuple[int, Layout]]:
    """Yield those of the named functions whose text encloses the code, with how far out each is."""
    for depth in itertools.count():
        if layout is None:
            return
        yield from [(depth, layout)] if layout.name else []
        layout = layout.parent


def _named(name: Local | Cell | None, layout: Layout | None, env: Env) -> Any:
    holder = _slot_reader(*_address(name, layout))(env) if isinstance(name, Local) else name
    return holder.value if isinstance(holder, Cell | Box) else holder


def _enclosing(layout: Layout | None, env: Env) -> list[Closure]:
    """Return the named procedures whose text encloses the code, innermost first."""
    found = (_named(each.name, layout, env) for _, each in _named_layouts(layout))
    return [procedure for procedure in found if isinstance(procedure, Closure)]


def _entered(layout: Layout | None, env: Env) -> recorded_flow.Entered:
    return {
        procedure: [_slot_reader(depth, slot)(env) for slot in each.slots.values()]
        for depth, each in _named_layouts(layout)
        if each.recurs and isinstance(procedure := _named(each.name, layout, env), Closure)
    }


@_compile.register
def _if(node: nodes.If, layout: Layout | None) -> Code:
    test, then, otherwise = (_compile(n, layout) for n in (node.test, node.then, node.otherwise))
    run_then, run_otherwise, span = then.run, otherwise.run, _in_user_code(node.span)

    def choose(value: Any, env: Env, k: Frame) -> Step:
        if value is not True and value is not False:
            site.span = span or site.span
            value = verdict(value)
            if type(value) is not bool:
                sides = partial(run_then, env), partial(run_otherwise, env)
                if node.fork:
                    return node.fork(value, sides, k)
                if isinstance(value, Unknown):
                    raise places.stop("a test is not known in")
                if is_recording():
                    return recorded_flow.branch(value, *sides, _entered(layout, env), k)
                return control_flow.branch(value, *sides, _enclosing(layout, env), k)
        return run_then(env, k) if value else run_otherwise(env, k)

    decide, first, second = test.value, then.value, otherwise.value
    if decide is None or first is None or second is None:
        return _then(test, choose)

    def value(env: Env) -> Any:
        tested = decide(env)
        if tested is False:
            return second(env)
        if isinstance(tested, Tensor | Truth | Unknown):
            return machine.run(partial(choose, tested, env))
        return first(env)

    return _direct(value)


@_compile.register
def _begin(node: nodes.Begin, layout: Layout | None) -> Code:
    *steps, last = (_compile(step, layout) for step in node.steps)
    values = [code.value for code in (*steps, last) if code.value]
    if len(values) == len(node.steps):
        return _direct(lambda env: [value(env) for value in values][-1])

    def proceed(start: int, env: Env, k: Frame) -> Step:
        for position in range(start, len(steps)):
            step = steps[position]
            if step.value is None:
                return step.run(env, (resume, k, k[DEPTH] + 1, step.span, env, position))
            step.value(env)
        return last.run(env, k)

    def resume(_: Any, frame: Frame) -> Step:
        return proceed(frame[DATA] + 1, frame[ENV], frame[PARENT])

    return Code(lambda env, k: proceed(0, env, k))


def _boxing(variables: Sequence[Local], body: Code) -> Callable[[Env, Frame], Step]:
    slots = [slot for slot, variable in enumerate(variables, 1) if variable.assigned]

    def run(env: Env, k: Frame) -> Step:
        for slot in slots:
            env[slot] = Box(env[slot])
        return body.run(env, k)

    return run if slots else body.run


@_compile.register
def _function(
    node: nodes.Function, layout: Layout | None, name: Local | Cell | None = None
) -> Code:
    inner, code = Layout.of(node.parameters, layout), node.code
    inner.captures, inner.name = {}, name
    code.body = _boxing(node.parameters, _compile(node.body, inner))
    code.captures = list(inner.captures.values())
    code.count_turns = _turn_counter(node, name, inner) if name else None
    return _direct(lambda env: Closure(code, env))


def _turn_counter(
    node: nodes.Function, name: Local | Cell, layout: Layout
) -> Callable[[Env], int | None]:
    @cache  # Only a loop that is being compiled asks.
    def limits() -> list[tuple[Counter, Value | None]]:
        return [(each, _compile(each.limit, layout).value) for each in counters(node, name)]

    def count(env: Env) -> int | None:
        try:
            with places.tracing("counted"):  # Finding a limit must change nothing.
                turns = [c.turns(env[1 + c.position], limit(env)) for c, limit in limits() if limit]
        except EshkolError:  # The loop itself may never get as far as this limit.
            return None
        return min(filter(None, turns), default=None)

    return count


@_compile.register
def _block(node: nodes.Block, layout: Layout | None) -> Code:
    body = _compile(node.body, Layout.of(node.variables, layout))

    def fresh(env: Env) -> Env:
        return [env, *(Box(UNSET) if variable.assigned else UNSET for variable in node.variables)]

    if (value := body.value) is not None:
        return _direct(lambda env: value(fresh(env)))
    return Code(lambda env, k: body.run(fresh(env), k))


@_compile.register
def _within(node: nodes.Within, layout: Layout | None) -> Code:
    run = _compile(node.body, layout).run
    return _then(_compile(node.watcher, layout), lambda it, env, k: it.around(partial(run, env), k))


@_compile.register
def _let(node: nodes.Let, layout: Layout | None) -> Code:
    inner = Layout.of([variable for variable, _ in node.bindings], layout)
    codes = [(variable.assigned, _compile(value, inner)) for variable, value in node.bindings]
    body = _compile(node.body, inner)

    def fill(env: Env) -> Code | None:
        """Bind variables up to the first whose value needs the machine, and return its code."""
        for position in range(len(env) - 1, len(codes)):
            boxed, code = codes[position]
            if code.value is None:
                return code
            env.append(Box(code.value(env)) if boxed else code.value(env))
        return None

    def proceed(env: Env, k: Frame) -> Step:
        if (code := fill(env)) is None:
            return body.run(env, k)
        return code.run(env, (resume, k, k[DEPTH] + 1, code.span, env, len(env)))

    def resume(value: Any, frame: Frame) -> Step:
        env, slot = frame[ENV], frame[DATA]
        if len(env) > slot:  # Resumed again: the first time's bindings must stay as they were.
            env = env[:slot]
        env.append(Box(value) if codes[slot - 1][0] else value)
        return proceed(env, frame[PARENT])

    if (result := body.value) is None or not all(code.value for _, code in codes):
        return Code(lambda env, k: proceed([env], k))

    def value(outer: Env) -> Any:
        fill(env := [outer])
        return result(env)

    return _direct(value)


@_compile.register
def _apply(node: nodes.Apply, layout: Layout | None) -> Code:
    codes = [_compile(part, layout) for part in (node.operator, *node.operands)]
    span = _in_user_code(node.span)
    values = [code.value for code in codes if code.value]
    callee = node.operator.value if isinstance(node.operator, nodes.Constant) else None
    variable = node.operator.variable if isinstance(node.operator, nodes.Read) else None
    callers = [each for _, each in _named_layouts(layout) if each.name is variable]
    if recurs := bool(callers):
        callers[0].recurs = True

    def call(procedure: Any, arguments: Sequence[Any], env: Env, k: Frame) -> Step:
        if span:
            site.span = span
        if recurs and places.any_trace():
            return control_flow.recur(procedure, arguments, lambda: _enclosing(layout, env), k)
        return apply(procedure, arguments, k)

    if len(values) < len(codes):
        return _apply_in_steps(codes, call, span)
    operator, *operands = values
    if isinstance(callee, Primitive) and callee.accepts(len(operands)):
        return _direct(_apply_primitive(callee.function, operands, span))

    return Code(
        lambda env, k: call(operator(env), [operand(env) for operand in operands], env, k),
        span=span,
    )


def _apply_primitive(
    function: Callable[..., Any], operands: list[Value], span: Span | None
) -> Value:
    def general(env: Env) -> Any:
        arguments = [operand(env) for operand in operands]
        if span:
            site.span = span
        return function(*arguments)

    if len(operands) != 2:
        return general
    first, second = operands

    def binary(env: Env) -> Any:
        a, b = first(env), second(env)
        if span:
            site.span = span
        return function(a, b)

    return binary


def _apply_in_steps(codes: Sequence[Code], call: Callable[..., Step], span: Span | None) -> Code:
    def proceed(values: tuple[Any, ...], env: Env, k: Frame) -> Step:
        for code in codes[len(values) :]:
            if code.value is None:
                return code.run(env, (resume, k, k[DEPTH] + 1, code.span, env, values))
            values += (code.value(env),)
        return call(values[0], values[1:], env, k)

    def resume(value: Any, frame: Frame) -> Step:
        return proceed((*frame[DATA], value), frame[ENV], frame[PARENT])

    return Code(lambda env, k: proceed((), env, k), span=span)
