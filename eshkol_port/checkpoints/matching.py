"""Which of a checkpoint's tensors each weight is: by its name, else by its values."""

from __future__ import annotations

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_port.checkpoints import likeness, names
from eshkol_port.checkpoints.evidence import Evidence
from eshkol_port.checkpoints.reading import Checkpoint


class Matching:
    """`places` gives the checkpoint's names for a weight: several, if it holds tied copies.

    `notes` tell of each pairing that names alone did not make.
    """

    def __init__(self, ours: Evidence, checkpoint: Checkpoint) -> None:
        self.ours, self.checkpoint, self.theirs = ours, checkpoint, checkpoint.tensors
        self.notes: list[str] = []
        known = {p: [p] if checkpoint.is_port else ours.names(p) for p in ours.weights}
        self.renaming = self._renaming(known)
        self.named = names.by_name(known, self.theirs, self.renaming)
        self.places = {path: [name] for path, name in self.named.items()}
        self._pair_by_value()
        self._pair_neighbours()
        self._pair_ties()

    @property
    def unplaced(self) -> list[str]:
        """The learned weights that the checkpoint has no place for."""
        left = (path for path in self.ours.weights if path not in self.places)
        return [path for path in left if not self.ours.is_setting(path)]

    @property
    def spare(self) -> list[str]:
        """The checkpoint's tensors that are no weight of the model."""
        taken = {name for found in self.places.values() for name in found}
        return [name for name in self.theirs if name not in taken]

    def orders(self, path: str, name: str) -> frozenset[likeness.Order]:
        return likeness.orders(self.ours.weights[path].shape, self.theirs[name].shape)

    def distance(self, array: np.ndarray, name: str) -> float:
        theirs = self.theirs[name]
        orders = likeness.orders(array.shape, theirs.shape)
        return min((likeness.distance(array, theirs, o) for o in orders), default=np.inf)

    def _renaming(self, known: dict[str, list[str]]) -> names.Renaming:
        """A checkpoint may hold two networks of one shape, and then only values can choose."""
        if len(choices := names.renamings(known, self.theirs)) == 1:
            return choices[0]

        def typical_distance(renaming: names.Renaming) -> float:
            pairs = names.by_name(known, self.theirs, renaming).items()
            found = [self.distance(self.ours.weights[path], name) for path, name in pairs]
            return float(np.median([each for each in found if each < np.inf] or np.inf))

        if chosen := likeness.nearest({each: typical_distance(each) for each in choices}):
            return chosen
        prefixes = listing(f"{each.ours}* as {each.theirs}*" for each in choices)
        message = f"the model fits {self.checkpoint.title} in several ways: {prefixes}"
        raise EshkolError("checkpoint", message, hint="save a checkpoint that holds only one")

    def _pair_by_value(self) -> None:
        """A matrix may also be a second copy of one that the checkpoint ties."""
        spare = self.spare
        for path in self.unplaced:
            is_matrix = self.ours.weights[path].ndim > 1
            fitting = [n for n in (self.theirs if is_matrix else spare) if self.orders(path, n)]
            for array in self.ours.values(path) if fitting else ():
                distances = {name: self.distance(array, name) for name in fitting}
                best = min(distances, key=distances.__getitem__)
                copies = [n for n in fitting if n != best and distances[n] == distances[best]]
                rivals = {n: d for n, d in distances.items() if not (is_matrix and n in copies)}
                if likeness.nearest(rivals):
                    self.places[path] = [next((n for n in (best, *copies) if n in spare), best)]
                    break
        self._note("paired by their values", [p for p in self.places if p not in self.named])

    def _pair_neighbours(self) -> None:
        """A layer's bias lies beside its matrix, whatever the layer is called."""
        modules = {
            names.module_of(path): names.module_of(found[0])
            for path, found in self.places.items()
            if path not in self.named and self.ours.weights[path].ndim > 1
        }
        paired = []
        for path in self.unplaced:
            if (module := names.module_of(path)) and module in modules:
                name = modules[module] + path.removeprefix(module)
                if name in self.spare and self.orders(path, name):
                    self.places[path] = [name]
                    paired.append(path)
        self._note("paired because their layers are", paired)

    def _pair_ties(self) -> None:
        """A tied weight may be stored under either of its names, or under both."""
        paired = []
        for path in [path for path in self.ours.weights if not self.ours.is_setting(path)]:
            fitting = [name for name in self.spare if self.orders(path, name)]
            if path in self.places:
                first = self.theirs[self.places[path][0]]
                fitting = [name for name in fitting if _is_copy(first, self.theirs[name])]
            elif len(fitting) > 1 or not self.ours.is_tied(path):
                continue
            if fitting:
                self.places[path] = [*self.places.get(path, ()), *fitting]
                paired.append(path)
        self._note("taken to be tied", paired)

    def _note(self, how: str, paths: list[str]) -> None:
        if paths:
            pairs = (f"{path} with {' and '.join(self.places[path])}" for path in paths)
            self.notes.append(f"{how}: {listing(pairs, 6)}")


def _is_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Learned numbers do not agree by chance, but zeros and ones do."""
    is_equal = any(np.array_equal(first, each) for each in (second, second.T))
    return is_equal and bool((first != first.flat[:1]).any())
