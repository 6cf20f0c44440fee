"""Seeded inputs for a model, at several sizes, with integers in the range that their use allows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.graph import Graph
from eshkol_lang.ops.quantization import block_gather, qdq_gather
from eshkol_lang.syntax.forms import Name
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Size, Variable
from eshkol_port.model.inputs import Input
from eshkol_port.model.model import Model
from eshkol_port.verification import words

# The batch size, and every other free size. The later ones suit networks that shrink an image.
_SIZES = ((2, 16), (1, 1), (3, 7), (1, 32), (2, 64), (1, 8), (2, 2), (1, 128), (1, 224), (2, 224))
_LONG = 1, 1024  # For an original that states its limit, and may hide a window below it.
_MOST_ELEMENTS = 2**24
_SMALL_INTEGERS = 8
_KEEP_ELEMENTS = {
    *(ops.cast, ops.reshape, ops.squeeze, ops.unsqueeze, ops.expand, ops.permute, ops.transpose),
    *(ops.slice_, ops.tile, ops.concat, ops.where, ops.ensure),
}


@dataclass(frozen=True)
class Case:
    title: str
    inputs: Mapping[str, np.ndarray]

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())

    def with_positive_floats(self) -> Case:
        """Return the case moved into (0, 1), where logarithms and roots are defined."""
        moved = {
            name: (0.5 + 0.4 * np.tanh(array.astype(float))).astype(array.dtype)
            for name, array in self.inputs.items()
            if dtypes.is_float(array.dtype) and not _is_mask(name)
        }
        return Case(self.title, {**self.inputs, **moved})


def generate(model: Model, seed: int) -> Iterator[Case]:
    """Yield cases, the most telling first. A model may well refuse some of them."""
    inputs, graph = model._program.inputs, model._graph
    forms = {each.name: _declared(each) for each in inputs}
    fixed = _fixed_sizes(graph) if graph else {}
    limits = {name: _index_limit(x, graph) for name, x in graph.inputs.items()} if graph else {}
    random = np.random.default_rng(seed)
    largest = model._provenance.largest_sizes
    for batch, other in (*_SIZES[:2], _LONG, *_SIZES[2:]) if largest else _SIZES:
        chosen = _choose_sizes([form for _, form in forms.values()], batch, other) | fixed
        chosen = {name: max(1, min(size, largest.get(name, size))) for name, size in chosen.items()}
        chosen |= _sums(chosen, model._provenance.sizes)
        shapes = {name: [chosen.get(s, s) for s in form] for name, (_, form) in forms.items()}
        if (
            chosen
            and sum(np.prod(shape, dtype=float) for shape in shapes.values()) > _MOST_ELEMENTS
        ):
            continue
        arrays = {
            name: words.draw(graph, name, shapes[name], random)
            if dtype == dtypes.STRING
            else _draw(name, dtype, shapes[name], limits.get(name), random)
            for name, (dtype, _) in forms.items()
        }
        title = ", ".join(f"{name}={size}" for name, size in chosen.items())
        yield Case(title or "fixed sizes", arrays)


def are_finite(outputs: Mapping[str, np.ndarray]) -> bool:
    return all(np.isfinite(y).all() for y in outputs.values() if dtypes.is_float(y.dtype))


def first_that_runs(model: Model, seed: int) -> Case:
    """Return a case for a model that has no reference to say which inputs are fair."""
    refusal = EshkolError("input", "generated inputs would be too large")
    for count, case in enumerate(generate(model, seed)):
        try:
            is_finite = are_finite(model(case.inputs))
            return case if is_finite else case.with_positive_floats()
        except EshkolError as error:
            refusal = refusal if count else error
    refusal.hint = "if the model needs particular inputs, pass them with --inputs IN.npz"
    raise refusal


def _declared(given: Input) -> tuple[dtypes.DType, list[int | str]]:
    """Return an input's dtype and sizes. Those without a name are named for their axis."""
    pattern = given.pattern
    if not pattern or not pattern.dtype or pattern.shape is None or ... in pattern.shape:
        message = f"cannot make up the input {given.name} without its dtype and rank"
        raise EshkolError("input", message, hint="annotate it in forward, or pass --inputs")
    return pattern.dtype, [
        size.text if isinstance(size, Name) else size if isinstance(size, int) else f"axis {axis}"
        for axis, size in enumerate(pattern.shape)
    ]


def _choose_sizes(forms: Sequence[Sequence[int | str]], batch: int, other: int) -> dict:
    names = [size for form in forms for size in form if isinstance(size, str)]
    firsts = [name for name in names if any(name in form[:1] for form in forms)]
    batches = [name for name in names if "batch" in name.lower()] or firsts
    return {name: batch if name in batches else other for name in names}


def _fixed_sizes(graph: Graph) -> dict[str, int]:
    """Return the sizes that are declared free, but that a weight fixes: an image's channels."""
    found = {}
    for value in graph.inputs.values():
        for axis, size in enumerate(value.shape):
            others = (side for pair in graph.equations if size in pair for side in pair)
            number = next((side for side in others if isinstance(side, int)), None)
            if isinstance(size, Size) and isinstance(size.factor, Variable) and number is not None:
                found[f"axis {axis}" if size.factor.name == "?" else size.factor.name] = number
    return found


def _sums(chosen: Mapping[str, int], outside: Mapping[str, str]) -> dict[str, int]:
    """Return the sizes that the original names by a sum, such as `past_length + 1`."""
    known = {outside.get(name, name): size for name, size in chosen.items()}
    terms = {name: re.split(r"\s*\+\s*", outside.get(name, name)) for name in chosen}
    return {
        name: sum(known.get(term) or int(term) for term in each)
        for name, each in terms.items()
        if all(term in known or term.isdecimal() for term in each)
    }


def _index_limit(source: Abstract, graph: Graph) -> int | None:
    """Return the size of the shortest axis that the elements of `source` index."""
    carriers, limits = {source}, []
    for node in graph.nodes:
        if node.op in (block_gather, qdq_gather) and node.call["indices"] in carriers:
            limits.append(node.call["weight"].shape[0])
        elif node.op in (ops.gather, ops.take_along) and node.call["indices"] in carriers:
            size = node.call["x"].shape[node.call["axis"]]
            limits.append(size if isinstance(size, int) else 1)
        elif node.op in _KEEP_ELEMENTS and not carriers.isdisjoint(node.operands):
            carriers.update(node.tensors)
    return min(limits, default=None)


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _draw(
    name: str,
    dtype: dtypes.DType,
    shape: Sequence[int],
    limit: int | None,
    random: np.random.Generator,
) -> np.ndarray:
    elements: np.ndarray
    if limit is not None:
        most = ml_dtypes.iinfo(dtype).max if dtypes.is_integer(dtype) else limit
        elements = random.integers(0, max(1, min(limit, most)), shape)
    elif _is_mask(name) and shape:
        elements = _padding_mask(shape, random)
    elif dtype == dtypes.E8M0:
        elements = 2.0 ** random.integers(-4, 4, shape)
    elif dtypes.is_float(dtype):
        elements = random.standard_normal(shape)
    elif dtypes.is_narrow(dtype):
        codes = ml_dtypes.iinfo(dtype)
        elements = random.integers(codes.min, codes.max + 1, shape)
    elif dtype == dtypes.BOOL:
        elements = random.integers(0, 2, shape)
    else:
        stop = np.iinfo(dtype).max if dtype.itemsize == 1 else _SMALL_INTEGERS  # Bytes are pixels.
        elements = random.integers(1, stop, shape)
    return np.asarray(elements).astype(dtype)


def _padding_mask(shape: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """Return rows of ones and then zeros. The first row is full, and the others are not."""
    lengths = random.integers(1, max(2, shape[-1]), (*shape[:-1], 1))
    lengths.flat[:1] = shape[-1]
    return np.arange(shape[-1]) < lengths
