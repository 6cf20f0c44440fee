"""Seeded edits of a port's source, of the kinds that break shapes."""

import random
import re

import jax

import eshkol_port
from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.syntax.forms import Atom, Group, Name
from eshkol_lang.syntax.reader import read
from eshkol_port.model.checking import check_folder

WRAPPERS = "(transpose {})", "(sum {} -1)", "(unsqueeze {} 1)", "(concat [{0} {0}] -1)", "(flatten {})"


def _forms(form):
    yield form
    for item in form.items if isinstance(form, Group) else ():
        yield from _forms(item)


def edits(text):
    """Yield each place with what could stand there instead."""
    forms = [each for top in read(Source("model.esk", text)) for each in _forms(top)]
    paths = sorted({each.text for each in forms if isinstance(each, Name) and each.text[:2] == "p."})
    for form in forms:
        if isinstance(form, Atom) and type(form.value) is int:
            yield form.span, [str(form.value + 1), str(2 * form.value + 3)]
        elif isinstance(form, Name) and form.text in paths:
            yield form.span, [each for each in paths if each != form.text]
        elif isinstance(form, Group) and re.match(r"\((linear|conv|\+|\*|\w+-norm|\S+-heads|gather)\s", form.span.text):
            yield form.span, [each.format(form.span.text) for each in WRAPPERS] + [form.items[1].span.text]


def fails(folder, inputs):
    """Return whether the model cannot be traced on `inputs`, as JAX sees them."""
    try:
        model = eshkol_port.load(folder)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        with jax.enable_x64(True):
            jax.eval_shape(model._program.staged._traced, model._weights, shapes)
    except EshkolError:
        return True
    return False


def sweep(folder, inputs, count, seed=0):
    """Yield `count` faulty edits with what `check` finds. It must pass the edits that do run."""
    file, draw = folder / "model.esk", random.Random(seed)
    original = file.read_text("utf-8")
    choices = [(span, new) for span, options in edits(original) for new in draw.sample(options, min(3, len(options)))]
    draw.shuffle(choices)
    try:
        for span, new in choices:
            file.write_text(original[: span.start] + new + original[span.end :], "utf-8")
            edit, found = f"line {span.line}: {span.text} became {new}", check_folder(folder)
            if fails(folder, inputs):
                yield edit, found
                if (count := count - 1) == 0:
                    return
            else:
                assert not found.of("error"), edit
    finally:
        file.write_text(original, "utf-8")
