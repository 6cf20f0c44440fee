"""Seeded edits of a port's source, of the kinds that break shapes."""

import random
import re

import jax

import eshkol_port
from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.syntax.forms import Atom, Group, Name
from eshkol_lang.syntax.reader import read
from eshkol_port.model.checking import check_folder

WRAPPERS = ["(transpose {})", "(sum {} -1)", "(unsqueeze {} 1)", "(concat [{0} {0}] -1)"]
WRAPPED = re.compile(r"\((linear|conv|gather|[+*]|\w+-norm|\w+-heads)\s")


def _forms(form):
    """The inputs of `forward` stay as they are."""
    if not form.span.text.startswith("(forward"):
        yield form
        for item in form.items if isinstance(form, Group) else ():
            yield from _forms(item)


def _edits(text):
    """Yield each place with what could stand there instead."""
    forms = [each for top in read(Source("model.esk", text)) for each in _forms(top)]
    paths = sorted({x.text for x in forms if isinstance(x, Name) and x.text.startswith("p.")})
    for form in forms:
        if isinstance(form, Atom) and type(form.value) is int:
            yield form.span, [str(form.value + 1), str(2 * form.value + 3)]
        elif isinstance(form, Name) and form.text in paths:
            yield form.span, [each for each in paths if each != form.text]
        elif WRAPPED.match(form.span.text):
            wrapped = [each.format(form.span.text) for each in WRAPPERS]
            yield form.span, [*wrapped, form.items[1].span.text]


def _fails(folder, inputs):
    """Return whether JAX cannot trace the model on the shapes of `inputs`."""
    try:
        with jax.enable_x64(True):
            model = eshkol_port.load(folder)
            jax.eval_shape(model.apply, model.params, inputs)
    except EshkolError:
        return True
    return False


def missed(folder, inputs, count, seed=0):
    """Return those of `count` faulty edits in which `check` finds no error."""
    file, draw = folder / "model.esk", random.Random(seed)
    original = file.read_text("utf-8")
    choices = [
        (span, new)
        for span, options in _edits(original)
        for new in draw.sample(options, min(3, len(options)))
    ]
    draw.shuffle(choices)
    faults = {}
    for span, new in choices:
        file.write_text(original[: span.start] + new + original[span.end :], "utf-8")
        edit, errors = f"{span}: {span.text} became {new}", check_folder(folder).of("error")
        if _fails(folder, inputs):
            faults[edit] = errors
        else:  # These sizes may be among the few that are left.
            assert not [each for each in errors if each.code != "fixed-size"], edit
        if len(faults) == count:
            break
    file.write_text(original, "utf-8")
    assert len(faults) == count
    return [edit for edit, errors in faults.items() if not errors]
