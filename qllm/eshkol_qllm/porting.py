"""From a qLLM's configuration and tensors to a port."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from importlib import resources

import numpy as np

from eshkol_lang.errors import EshkolError, Source, did_you_mean, listing
from eshkol_lang.syntax.forms import Form, Group
from eshkol_lang.syntax.layout import WIDTH, flat, lay_out
from eshkol_lang.syntax.reader import read
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.model.port import SOURCE_FILE, Outside, Port, Provenance
from eshkol_port.porting.paths import paths_for
from eshkol_port.porting.spelling import form as call
from eshkol_port.porting.spelling import name
from eshkol_qllm.config import METADATA_KEY, Block, Config
from eshkol_qllm.settings import assumptions, settings_of
from eshkol_qllm.specialise import Specialiser, items

GENERIC = resources.files("eshkol_qllm") / "qllm.esk"

_OPTIONAL_TENSOR = re.compile(r"(position|output)_weights|final_norm_(gamma|beta)|blocks\.\d+\..*")
_MODULES = {
    "eshkol/geometry": ("project-to-ball", "hyperbolic-distance", "projected-distance"),
    "eshkol/nn": ("dropout",),
}


def port(
    config: Config,
    types: Mapping[str, TensorType],
    load: Callable[[], Mapping[str, np.ndarray]],
    origin: str,
    metadata: Mapping[str, str] | None = None,
) -> Port:
    """`load` gives the tensors, and is called only once their `types` fit the configuration."""
    check_tensors(config, types, origin)
    needed = list(config.shapes())
    extra = [each for each in types if each not in needed]
    paths = dict(
        zip(needed + extra, paths_for(needed + [f"unused.{n}" for n in extra]), strict=True)
    )
    source = _source(config, {types[each].dtype for each in needed}, bool(extra))
    provenance = Provenance(
        plugins=("geometry",) * any(block.is_curved for block in config.blocks),
        weights={paths[each]: Outside(each) for each in extra},
        metadata={**(metadata or {}), METADATA_KEY: config.to_json()},
        largest_sizes={"seq": config.max_seq_len},
    )
    weights = {paths[each]: array for each, array in load().items()}
    return Port({SOURCE_FILE: source}, weights, provenance, notes=tuple(_notes(config, extra)))


def _notes(config: Config, extra: list[str]) -> Iterator[str]:
    if extra:
        yield f"the model has no use for {listing(extra)}, which is kept"
    if assumed := assumptions(config):
        yield (
            "the textbook's definitions of these are assumed until you verify the port against"
            f" your C library: {listing(assumed, 30)}"
        )
    if config.exact:
        yield "the port has exact arithmetic, so the C will compute other logits from its weights"
    if any(_reaches_the_boundary(block, config.exact) for block in config.blocks):
        yield (
            "queries and keys can reach the boundary, where geodesic scores are ill-conditioned:"
            " in float32, expect the logits to agree with the C's to only a few digits"
        )
    if any(b.window for b in config.blocks) and all(b.type != "sparse" for b in config.blocks):
        yield "no block has the type sparse, so the window has no effect"


def _reaches_the_boundary(block: Block, exact: bool) -> bool:
    """The C projects into the ball of its curvature, but measures in the unit ball."""
    is_loose = block.unprojected or (not exact and block.curvature > -1)
    return block.scoring == "geodesic" and is_loose


def check_tensors(config: Config, types: Mapping[str, TensorType], origin: str) -> None:
    def refuse(objection: str, hint: str | None) -> EshkolError:
        return EshkolError("weights", f"{origin}: {objection}", hint=hint)

    shapes = config.shapes()
    extra = [each for each in types if each not in shapes]
    if missing := [each for each in shapes if each not in types]:
        hint = did_you_mean(missing[0], extra) and f"it has {listing(extra)}; is one misnamed?"
        objection = f"the configuration calls for {listing(missing)}, which is missing"
        raise refuse(objection, hint or "write it too, or turn its option off")
    if contrary := list(filter(_OPTIONAL_TENSOR.fullmatch, extra)):
        objection = f"it holds {listing(contrary)}, which the configuration has no place for"
        raise refuse(
            objection, "correct the configuration; or leave it out, and add it to the port by hand"
        )
    for each, shape in shapes.items():
        dtype, found = types[each].dtype, types[each].shape
        if found != shape:
            objection = f"{each} has the shape {show_shape(found)}, but the configuration makes it"
            hint = "a matrix is [in out]" if found[::-1] == shape else "correct one of them"
            raise refuse(f"{objection} {show_shape(shape)}", hint)
        if not dtypes.is_float(dtype):
            objection = f"{each} is {dtypes.name_of(dtype)}, and a model's weights must be floats"
            raise refuse(objection, "convert it first: no scale for integers is published")


def _source(config: Config, stored: set[dtypes.DType], has_extra: bool) -> str:
    specialiser = Specialiser(Source("qllm.esk", GENERIC.read_text("utf-8")))
    _, bindings, result = items(specialiser.body_of("qllm-logits", settings_of(config)))
    wide = "f64" if dtypes.F64 in stored else "f32"
    widening = [_form(f"[p (tree-map (lambda (w) (cast w {wide})) p)]")]
    steps = [*widening * (stored != {dtypes.BY_NAME[wide]}), *items(bindings)]
    logits = call("record", _form(":logits"), result)
    header = _form("(forward p [input_ids : (Tensor i64 [batch seq])])")
    forms = [
        *[_form("(weight unused.* :role constant)")] * has_extra,
        *specialiser.definitions,
        call("define", header, call("let*", Group(tuple(steps)), logits)),
    ]
    words = set(re.findall(r"\(([\w-]+)", " ".join(map(flat, forms))))
    modules = ["eshkol/xla", *(each for each, names in _MODULES.items() if words & set(names))]
    head = name("qllm"), call("require", *map(name, modules)), call("provide", name("forward"))
    return f"{_preface(config)}\n\n{lay_out(call('module', *head, *forms))}\n"


def _preface(config: Config) -> str:
    text = f"A qLLM, in {'exact arithmetic' if config.exact else 'the arithmetic of its C code'}."
    if assumed := assumptions(config):
        text += f" These follow the textbook, and are assumed: {listing(assumed, 30)}."
    return textwrap.fill(text, WIDTH, initial_indent=";; ", subsequent_indent=";; ")


def _form(text: str) -> Form:
    return read(Source("<qllm>", text))[0]
