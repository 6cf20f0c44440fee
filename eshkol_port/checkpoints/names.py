"""Pairing by name, where one side may have a prefix such as `bert.` that the other lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

# What TensorFlow called a norm's weights lives on in checkpoints of BERT.
_SYNONYMS = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class Renaming:
    """The checkpoint has the prefix `theirs` where the model has `ours`."""

    ours: str = ""
    theirs: str = ""

    def __call__(self, name: str) -> str:
        return self.theirs + name.removeprefix(self.ours) if name.startswith(self.ours) else name


def module_of(name: str) -> str:
    """Return the start of a name, up to and with its last dot."""
    return name[: name.rfind(".") + 1]


def renamings(ours: Mapping[str, Sequence[str]], theirs: Collection[str]) -> list[Renaming]:
    """Return those that pair the most weights. `ours` gives the names that each may go by."""
    prefixes = defaultdict(list)
    for name in theirs:
        for prefix, rest in _splits(_usual(name)):
            prefixes[rest].append(prefix)
    paired = defaultdict[Renaming, set[str]](set)
    for path, names in ours.items():
        for prefix, rest in (split for name in names for split in _splits(_usual(name))):
            for other in prefixes[rest]:
                paired[Renaming(prefix, other)].add(path)
    most = max(map(len, paired.values()), default=0)
    best = [each for each, paths in paired.items() if len(paths) == most]
    if Renaming() in best or 2 * most <= len(ours):
        return [Renaming()]
    return [each for each in best if not _is_longer_than_needed(each)]


def _is_longer_than_needed(renaming: Renaming) -> bool:
    last = (prefix.removesuffix(".").rpartition(".")[2] for prefix in vars(renaming).values())
    return len(set(last)) == 1


def by_name(
    ours: Mapping[str, Sequence[str]], theirs: Collection[str], renaming: Renaming
) -> dict[str, str]:
    """Return their name for each path that has one. A head may lie outside the prefix."""
    spelled = {_usual(name): name for name in theirs} | {name: name for name in theirs}
    found: dict[str, str] = {}
    for rename in (renaming, Renaming()):
        for path, names in ours.items():
            tried = (each for name in map(rename, names) for each in (name, _usual(name)))
            name = next((spelled[each] for each in tried if each in spelled), None)
            if name is not None and path not in found and name not in found.values():
                found[path] = name
    return found


def _usual(name: str) -> str:
    field = name.removeprefix(module := module_of(name))
    return module + _SYNONYMS.get(field, field)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """A prefix holds no layer's number, and leaves more than a bare `weight` unless it is empty."""
    parts = name.split(".")
    yield "", name
    for count in range(1, len(parts) - (parts[-1] in _SYNONYMS.values())):
        if parts[count - 1].isdigit():
            return
        yield ".".join(parts[:count]) + ".", ".".join(parts[count:])
