"""Eshkol with the installed plugins, whose values come back as Python's."""

import re
from pathlib import Path

import jax

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_lang.library import random
from eshkol_lang.library.standard import BuiltinModule
from eshkol_port import registry
from eshkol_port.bridge.values import to_eshkol, to_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def runner(modules):
    """Return a function of Eshkol text, and of values by name, that runs after `require`s."""

    def run(text, **values):
        interpreter = Interpreter(registry.installed(), allow=PERMISSIONS)
        source = Source("<text>", f"(require eshkol/xla {modules})\n{text}")
        module = interpreter.new_module(source)
        BuiltinModule(values={name: to_eshkol(x) for name, x in values.items()}).install(module)
        with jax.enable_x64(True), random.generating():
            return jax.device_get(to_python(interpreter.run(source, module), "a test"))

    return run


def figures(text, label):
    """Return the numbers on the line of an example's output that starts with `label`."""
    line = re.search(f"^{re.escape(label)}(.*)", text, re.MULTILINE)[1]
    return [*map(float, re.findall(r"-?\d[\d.]*(?:e-?\d+)?", line))]
