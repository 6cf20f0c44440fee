"""Pairs and lists. The procedures that take a procedure are in `base.esk`."""

from __future__ import annotations

from typing import Any

from eshkol_lang import places
from eshkol_lang.data import NIL, List, Pair, make_list
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.syntax.writer import mention

library = Library()


def _not_a_pair(name: str, value: Any) -> EshkolError:
    return EshkolError("wrong-type", f"{name} needs a pair, got {mention(value)}")


@library.define("cons")
def _cons(car: Any, cdr: Any) -> Pair:
    return Pair(car, cdr)


@library.define("car")
def _car(pair: Any) -> Any:
    if not isinstance(pair, Pair):
        raise _not_a_pair("car", pair)
    return pair.car


@library.define("cdr")
def _cdr(pair: Any) -> Any:
    if not isinstance(pair, Pair):
        raise _not_a_pair("cdr", pair)
    return pair.cdr


@library.define("set-car!")
def _set_car(pair: Pair, value: Any) -> None:
    places.before_write(pair, "set-car!")
    pair.car = value


@library.define("set-cdr!")
def _set_cdr(pair: Pair, value: Any) -> None:
    places.before_write(pair, "set-cdr!")
    pair.cdr = value


@library.define("pair?")
def _is_pair(value: Any) -> bool:
    return isinstance(value, Pair)


@library.define("null?")
def _is_null(value: Any) -> bool:
    return value is NIL


@library.define("list?")
def _is_list(value: Any) -> bool:
    return value is NIL or (isinstance(value, Pair) and value.unroll()[1] is NIL)


@library.define("list")
def _list(*items: Any) -> Any:
    return make_list(items)


@library.define("length")
def _length(items: List) -> int:
    return len(list(items))


@library.define("reverse")
def _reverse(items: List) -> Any:
    return make_list(list(items)[::-1])


@library.define("append")
def _append(*lists: Any) -> Any:
    for each in lists[:-1]:
        if not isinstance(each, List):
            raise EshkolError("wrong-type", f"append needs lists, got {mention(each)}")
    return make_list([item for each in lists[:-1] for item in each], lists[-1]) if lists else NIL


@library.define("list-ref")
def _list_ref(items: List, index: int) -> Any:
    rest: Any = items
    for _ in range(index):
        rest = rest.cdr if isinstance(rest, Pair) else rest
    if index < 0 or not isinstance(rest, Pair):
        length = counted(len(list(items)), "element")
        raise EshkolError("out-of-range", f"list-ref got index {index} for a list of {length}")
    return rest.car


@library.define("range")
def _range(first: int, stop: int | None = None, step: int = 1) -> Any:
    """The integers from `first` up to just before `stop`, or from 0 up to just before `first`."""
    if step == 0:
        raise EshkolError("out-of-range", "range needs a step other than 0")
    return make_list(range(first) if stop is None else range(first, stop, step))
