"""Pairs and lists. The procedures that take a procedure are written in Eshkol."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cmp_to_key
from itertools import islice, product
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import NIL, List, Pair, TracedList, Vector, make_list
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator.branching import is_true
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.library.arithmetic import add, multiply
from eshkol_lang.library.scheme import checks
from eshkol_lang.library.scheme.checks import documented, items_of, wrong_type
from eshkol_lang.library.scheme.equivalence import is_alike, is_eqv, rows
from eshkol_lang.syntax.numerals import simplest
from eshkol_lang.syntax.writer import mention

library = Library()


@library.define("cons")
def _cons(car: Any, cdr: Any) -> Pair:
    """A new pair."""
    return Pair(car, cdr)


def _as_pair(value: Any) -> Pair | None:
    """The public compiler lets `car` and `cdr` take a vector apart too."""
    if isinstance(value, Pair):
        return value
    return Pair(items[0], Vector(items[1:])) if (items := rows(value)) else None


@library.define("car")
def _car(pair: Any) -> Any:
    """The first part of a pair: the first element of a list."""
    if isinstance(pair, Pair):
        return pair.car
    return _follow("car", "a", pair)


@library.define("cdr")
def _cdr(pair: Any) -> Any:
    """The second part of a pair: a list without its first element."""
    if isinstance(pair, Pair):
        return pair.cdr
    return _follow("cdr", "d", pair)


def _follow(name: str, path: str, start: Any) -> Any:
    value = start
    for step in reversed(path):
        if (pair := _as_pair(value)) is None:
            raise wrong_type(name, "a pair" if value is start else "more elements", start)
        value = pair.car if step == "a" else pair.cdr
    return value


def _accessor(name: str, path: str, doc: str) -> None:
    library.define(name)(documented(lambda items: _follow(name, path, items), doc))


_ORDINALS = (
    *("first", "second", "third", "fourth", "fifth"),
    *("sixth", "seventh", "eighth", "ninth", "tenth"),
)
for _skipped, _ordinal in enumerate(_ORDINALS):
    _accessor(_ordinal, "a" + "d" * _skipped, f"The {_ordinal} element of a list.")
for _path in ("".join(steps) for depth in (2, 3, 4) for steps in product("ad", repeat=depth)):
    _steps = " of the ".join(f"`c{step}r`" for step in _path)
    _accessor(f"c{_path}r", _path, f"The {_steps} of `items`.")


@library.define("set-car!")
def _set_car(pair: Pair, value: Any) -> None:
    """Make `value` the first part of `pair`."""
    places.before_write(pair, "set-car!")
    pair.car = value


@library.define("set-cdr!")
def _set_cdr(pair: Pair, value: Any) -> None:
    """Make `value` the second part of `pair`."""
    places.before_write(pair, "set-cdr!")
    pair.cdr = value


@library.define("pair?")
def _is_pair(value: Any) -> bool:
    """Whether `value` is a pair, as every list but the empty one is."""
    return isinstance(value, Pair) and not _is_null(value)


@library.define("null?")
def _is_null(value: Any) -> bool:
    """Whether `value` is the empty list."""
    if type(value) is TracedList:
        raise value.refusal()
    return value is NIL


@library.define("list?")
def _is_list(value: Any) -> bool:
    """Whether `value` is a chain of pairs that ends in the empty list."""
    return value is NIL or (isinstance(value, Pair) and value.unroll()[1] is NIL)


@library.define("%list")
def _checked_list(name: Any, value: Any) -> Any:
    """Return `value`, so that a procedure written in Eshkol refuses it under its own `name`."""
    if not isinstance(value, List):
        raise wrong_type(name, "a list", value)
    return value


@library.define("list")
def _list(*items: Any) -> Any:
    """A new list of `items`."""
    return make_list(items)


@library.define("list*", "cons*")
def _list_with_tail(first: Any, *rest: Any) -> Any:
    """A list of the arguments, with the last as its tail."""
    *items, tail = first, *rest
    return make_list(items, tail)


@library.define("make-list")
def _make_list(count: Any, fill: Any = 0, *more: Any) -> Any:
    """A list of `count` times `fill`; with more than two arguments, a list of them."""
    if more:
        return make_list((count, fill, *more))
    return make_list([fill] * checks.size("make-list", checks.whole("make-list", count)))


@library.define("range")
def _range(
    first: int | float | Fraction,
    stop: int | float | Fraction | None = None,
    step: int | float | Fraction = 1,
) -> Any:
    """The numbers from `first` up to just before `stop`, or from 0 up to just before `first`."""
    bounds = (0, first, step) if stop is None else (first, stop, step)
    if step == 0 or not all(-math.inf < bound < math.inf for bound in bounds):
        raise EshkolError("out-of-range", "range needs finite bounds and a step other than 0")
    start, stop, step = (simplest(Fraction(bound)) for bound in bounds)
    count = checks.size("range", max(0, -((start - stop) // step)))
    if type(start) is type(step) is int:
        return make_list(range(start, start + count * step, step))
    return make_list(add(bounds[0], multiply(index, bounds[2])) for index in range(count))


@library.define("length")
def _length(items: Any) -> int:
    """The number of elements in a list."""
    return len(items_of("length", items))


@library.define("reverse")
def _reverse(items: Any) -> Any:
    """A new list of the same elements, last first."""
    return make_list(items_of("reverse", items)[::-1])


@library.define("append")
def _append(*lists: Any) -> Any:
    """The elements of all the lists in one, which shares the last."""
    leading = [item for each in lists[:-1] for item in items_of("append", each)]
    checks.size("append", len(leading))
    return make_list(leading, lists[-1]) if lists else NIL


@library.define("list-copy")
def _list_copy(items: Any) -> Any:
    """New pairs with the same elements."""
    if not isinstance(items, Pair):
        return items
    elements, tail = items.unroll()
    if isinstance(tail, Pair):
        raise wrong_type("list-copy", "a list that ends", items)
    return make_list(elements, tail)


def pairs(items: Any) -> Iterator[Pair]:
    """Yield the pairs of a list, without end if it is circular."""
    while isinstance(items, Pair):
        yield items
        items = items.cdr


def _pair_at(name: str, items: Any, index: int) -> Pair:
    found = next(islice(pairs(items), index, None), None) if 0 <= index < checks.MAX_COUNT else None
    if found is None:
        length = counted(len(items_of(name, items)), "element")
        message = f"{name} got index {mention(index)} for a list of {length}"
        raise EshkolError("out-of-range", message)
    return found


@library.define("list-ref")
def _list_ref(items: Any, index: Any) -> Any:
    """The element at `index`, counting from 0."""
    return _pair_at("list-ref", items, checks.whole("list-ref", index)).car


@library.define("list-set!")
def _list_set(items: List, index: int, value: Any) -> None:
    """Put `value` at `index`, counting from 0."""
    pair = _pair_at("list-set!", items, index)
    places.before_write(pair, "list-set!")
    pair.car = value


def _split(name: str, items: Any, count: int) -> tuple[list[Any], Any]:
    leading = list(islice(pairs(items), checks.size(name, max(0, count))))
    return [pair.car for pair in leading], leading[-1].cdr if leading else items


@library.define("list-tail")
def _list_tail(items: List, count: int) -> Any:
    """What follows the first `count` elements, which must all be there."""
    skipped, rest = _split("list-tail", items, count)
    if len(skipped) < count:
        raise checks.out_of_range("list-tail", f"at least {counted(count, 'element')}", items)
    return rest


@library.define("take", "list-head")
def _take(items: List, count: int) -> Any:
    """The first `count` elements, or all if there are fewer."""
    return make_list(_split("take", items, count)[0])


@library.define("drop")
def _drop(items: List, count: int) -> Any:
    """What follows the first `count` elements: nothing if there are fewer."""
    return _split("drop", items, count)[1]


@library.define("last-pair")
def _last_pair(items: List) -> Any:
    """The last pair of a list, or the empty list if it has none."""
    return _final("last-pair", items) if isinstance(items, Pair) else items


@library.define("last")
def _last(items: Pair) -> Any:
    """The last element of a list."""
    return _final("last", items).car


def _final(name: str, items: Pair) -> Pair:
    elements, tail = items.unroll()
    if isinstance(tail, Pair):
        raise wrong_type(name, "a list that ends", items)
    return _pair_at(name, items, len(elements) - 1)


def _search(name: str, items: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """Return the first pair whose element is wanted, or else false."""
    rest, behind, moves = items, items, False  # At half the pace, `behind` is met in a cycle.
    while isinstance(rest, Pair):
        if is_wanted(rest.car):
            return rest
        rest, behind, moves = rest.cdr, behind.cdr if moves else behind, not moves
        if rest is behind:
            break
    if rest is not NIL:
        raise wrong_type(name, "a list", items)
    return False


def _searches(member: str, assoc: str, same: Callable[[Any, Any], bool]) -> None:
    def find_element(wanted: Any, items: Any) -> Any:
        """The rest of the list from the first element that is `eqv?` to `wanted`, or `#f`."""
        return _search(member.lstrip("%"), items, lambda item: same(wanted, item))

    def find_entry(key: Any, entries: Any) -> Any:
        """The first pair in `entries` whose `car` is `eqv?` to `key`, or `#f`."""
        name = assoc.lstrip("%")

        def has_key(entry: Any) -> bool:
            return same(key, checks.expect(name, "a pair for each entry", Pair, entry).car)

        found = _search(name, entries, has_key)
        return found.car if isinstance(found, Pair) else False

    library.define(member)(find_element)
    library.define(assoc)(find_entry)


_searches("memq", "assq", is_eqv)
_searches("memv", "assv", is_eqv)
_searches("%member", "%assoc", is_alike)


@library.define("%sort-directly")
def _sort_directly(items: Any, less: Any) -> Any:
    """Return `items` sorted if `less` is a primitive, which needs no machine; or else false."""
    if not (isinstance(less, Primitive) and less.accepts(2)):
        return False
    order = cmp_to_key(lambda a, b: -is_true(less.function(a, b)))
    return make_list(sorted(items_of("sort", items), key=order))
