"""How each weight's axes lie in a checkpoint. A square matrix fits either way, so shape is silent.

`nn.Linear` stores `[out in]`, and GPT-2's `Conv1D` stores `[in out]`.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from eshkol_lang.errors import EshkolError, listing
from eshkol_port.checkpoints import likeness
from eshkol_port.checkpoints.likeness import Order
from eshkol_port.checkpoints.matching import Matching

Pair = tuple[str, str]


def orient(matching: Matching) -> dict[Pair, Order]:
    """Return the order of our axes that gives theirs, for each path and each of its places."""
    return _Orienting(matching).settled()


class _Orienting:
    """Each kind of evidence narrows the orders that are left, and the surest goes first."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._ours = matching, matching.ours
        self._left = {
            (path, name): matching.orders(path, name)
            for path, found in matching.places.items()
            for name in found
        }

    def settled(self) -> dict[Pair, Order]:
        for pair in self._open():
            self._by_value(pair, self._ours.weights[pair[0]])
        for pair in self._open():
            if (imported := self._ours.imported(pair[0])) is not None:
                self._by_value(pair, imported)
        self._by_record()
        self._by_kin()
        if unsure := self._open():
            title = self._matching.checkpoint.title
            raise EshkolError(
                "checkpoint",
                f"nothing shows which way round {title} stores {listing(n for _, n in unsure)}: "
                "several orders of axes fit, and the values are not the model's",
                hint="use the checkpoint that the model was made from, with its original in place; "
                "or export this checkpoint to ONNX, and import that",
            )
        return {pair: min(orders) for pair, orders in self._left.items()}

    def _open(self) -> list[Pair]:
        return [pair for pair in self._left if len(self._effects(pair)) > 1]

    def _effects(self, pair: Pair) -> dict[Order, frozenset[Order]]:
        shape, found = self._ours.weights[pair[0]].shape, defaultdict(set)
        for order in self._left[pair]:
            found[likeness.effect(order, shape)].add(order)
        return {effect: frozenset(orders) for effect, orders in found.items()}

    def _by_value(self, pair: Pair, array: Any) -> None:
        theirs, choices = self._matching.theirs[pair[1]], self._effects(pair).values()
        distances = {orders: likeness.distance(array, theirs, min(orders)) for orders in choices}
        self._left[pair] = likeness.nearest(distances) or self._left[pair]

    def _recorded(self, pair: Pair) -> Order | None:
        if self._matching.checkpoint.is_port:
            return tuple(range(self._ours.weights[pair[0]].ndim))
        is_named = self._matching.named.get(pair[0]) == pair[1]
        return self._ours.recorded_order(pair[0]) if is_named else None

    def _by_record(self) -> None:
        """A name in the original came with its layout, unless this checkpoint shows otherwise."""
        recorded = {pair: o for pair in self._left if (o := self._recorded(pair)) is not None}
        if all(order in self._left[pair] for pair, order in recorded.items()):
            self._left |= {pair: frozenset([order]) for pair, order in recorded.items()}

    def _by_kin(self) -> None:
        """Weights of one kind lie alike, if all of them can. No layout reorders a kernel's axes."""
        if not (unsure := self._open()):
            return
        kinds = defaultdict(list)
        for pair, orders in self._left.items():
            kinds[self._ours.kind(pair[0])].append(orders)
        for pair in unsure:
            shared = frozenset.intersection(*kinds[self._ours.kind(pair[0])])
            upright = frozenset(o for o in shared if _keeps_kernel(o))
            self._left[pair] = upright or shared or self._left[pair]
        still = self._open()
        if inferred := [name for path, name in unsure if (path, name) not in still]:
            self._matching.notes.append(
                "taken to lie as the other layers of their kind do, since their own shapes and "
                f"values cannot tell: {listing(inferred, 3)}"
            )


def _keeps_kernel(order: Order) -> bool:
    kernel = [axis for axis in order if axis >= 2]
    return kernel == sorted(kernel)
