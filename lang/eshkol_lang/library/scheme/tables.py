"""Hash tables. Keys are compared with `equal?`, and stay in the order in which they came."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import (
    Bytevector,
    MutableString,
    Pair,
    Record,
    Symbol,
    Tensor,
    make_list,
)
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.elements import plain
from eshkol_lang.library.scheme import checks
from eshkol_lang.library.scheme.equivalence import is_equal, rows
from eshkol_lang.places import Clock, Place

library = Library()

_PARTS_HASHED = 256  # Enough to tell most keys apart, and a bound for circular ones.


class _Key:
    """Makes Python's dictionaries compare a value as `equal?` does."""

    __slots__ = ("digest", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.digest = value, _digest(value)

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and is_equal(self.value, other.value)


def _digest(value: Any) -> int:
    digest, waiting = 0, [value]
    for _ in range(_PARTS_HASHED):
        if not waiting:
            break
        value = plain(waiting.pop())
        if isinstance(value, Pair):
            waiting += (value.cdr, value.car)
        elif (items := rows(value)) is not None:
            waiting += items[:_PARTS_HASHED]
        elif isinstance(value, Bytevector | MutableString):
            digest = hash((digest, value.contents()[0]))
        elif not isinstance(value, Record | Tensor) and value == value:  # No NaN hashes as another.
            digest = hash((digest, value))
    return digest


def _hashable(key: Any) -> Hashable:
    key = key.text if isinstance(key, MutableString) else plain(key)
    return key if type(key) in (int, str, Symbol) else _Key(key)


class HashTable(Place):
    __slots__ = ("born", "entries")

    def __init__(self, entries: Iterable[tuple[Any, Any]] = ()) -> None:
        self.entries = {_hashable(key): (key, value) for key, value in entries}
        self.born = Clock.now

    def __str__(self) -> str:
        return "#<hash-table>"

    def contents(self) -> Sequence[Any]:
        return tuple(part for entry in self.entries.values() for part in entry)

    def restore(self, contents: Sequence[Any]) -> None:
        self.entries = HashTable(zip(contents[::2], contents[1::2], strict=True)).entries


def _entries(name: str, table: Any) -> dict[Hashable, tuple[Any, Any]]:
    return checks.expect(name, "a hash table", HashTable, table).entries


def _to_change(name: str, table: Any) -> dict[Hashable, tuple[Any, Any]]:
    entries = _entries(name, table)
    places.before_write(table, name)
    return entries


@library.define("make-hash-table")
def _make_table() -> HashTable:
    """A new, empty hash table."""
    return HashTable()


@library.define("hash")
def _table_of(*keys_and_values: Any) -> HashTable:
    """A new hash table of keys, each followed by its value."""
    if len(keys_and_values) % 2:
        raise EshkolError("arity", "hash needs a value after each key")
    return HashTable(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


@library.define("hash-table?")
def _is_table(value: Any) -> bool:
    """Whether `value` is a hash table."""
    return isinstance(value, HashTable)


@library.define("hash-ref", "hash-table-ref", "hash-table-ref/default")
def _ref(table: Any, key: Any, default: Any = False) -> Any:
    """The value of `key`, or else `default`."""
    entry = _entries("hash-ref", table).get(_hashable(key))
    return entry[1] if entry else default


@library.define("hash-has-key?", "hash-table-contains?", "hash-table-exists?")
def _has_key(table: Any, key: Any) -> bool:
    """Whether `key` has a value."""
    return _hashable(key) in _entries("hash-has-key?", table)


@library.define("hash-set!", "hash-table-set!")
def _set(table: Any, key: Any, value: Any) -> None:
    """Make `value` the value of `key`."""
    fixed = key.text if isinstance(key, MutableString) else key
    _to_change("hash-set!", table)[_hashable(key)] = fixed, value


@library.define("hash-remove!", "hash-table-delete!")
def _remove(table: Any, key: Any) -> bool:
    """Whether `key` had a value, which it now has no longer."""
    return _to_change("hash-remove!", table).pop(_hashable(key), None) is not None


@library.define("hash-clear!", "hash-table-clear!")
def _clear(table: Any) -> None:
    """Remove every key."""
    _to_change("hash-clear!", table).clear()


@library.define("hash-count", "hash-table-size", "hash-table-count")
def _count(table: Any) -> int:
    """The number of keys."""
    return len(_entries("hash-count", table))


@library.define("hash-keys", "hash-table-keys")
def _keys(table: Any) -> Any:
    """A list of the keys, oldest first."""
    return make_list(key for key, _ in _entries("hash-keys", table).values())


@library.define("hash-values", "hash-table-values")
def _values(table: Any) -> Any:
    """A list of the values, in the order of their keys."""
    return make_list(value for _, value in _entries("hash-values", table).values())


@library.define("hash-table-copy")
def _copy(table: Any) -> HashTable:
    """A new hash table with the same keys and values."""
    return HashTable(_entries("hash-table-copy", table).values())


@library.define("hash-table->alist")
def _to_alist(table: Any) -> Any:
    """A list of a `(key . value)` pair for each key."""
    return make_list(Pair(*entry) for entry in _entries("hash-table->alist", table).values())


@library.define("alist->hash-table")
def _from_alist(entries: Any) -> HashTable:
    """A new hash table of a list of `(key . value)` pairs. A key's last value counts."""
    name = "alist->hash-table"
    items = checks.items_of(name, entries)
    pairs = (checks.expect(name, "a pair for each entry", Pair, item) for item in items)
    return HashTable((pair.car, pair.cdr) for pair in pairs)
