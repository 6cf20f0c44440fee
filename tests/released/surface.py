"""All that a user's program may name, a line for each. Run this file to pin what is new."""

import inspect
import re
from importlib import import_module, resources
from pathlib import Path

from eshkol_lang import limits
from eshkol_lang.errors import Source
from eshkol_lang.interpreter import Interpreter
from eshkol_port import registry
from eshkol_port.cli.app import _application
from eshkol_port.manual.catalogue import Catalogue

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = (
    *("eshkol_port", "eshkol_port.plugin", "eshkol_port.testing", "eshkol_geometry", "eshkol_hub"),
    *("eshkol_optim", "eshkol_python", "eshkol_qllm", "eshkol_import_onnx.backend"),
)


def parameters(path, function):
    """A new optional parameter adds a line, and changes none."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        marks = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        place = "by name" if each.kind >= each.KEYWORD_ONLY else f"at {position}"
        is_plain = isinstance(each.default, bool | int | float | str | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=…"
        yield f"{path}({marks}{each.name}{default}) {place}"


def members(path, thing):
    yield path
    if inspect.isfunction(inspect.unwrap(thing)):
        yield from parameters(path, thing)
    elif inspect.isclass(thing):
        for owner in (each for each in thing.__mro__ if each.__module__.startswith("eshkol")):
            for name in (*vars(owner), *inspect.get_annotations(owner)):
                if not name.startswith("_") or name == "__call__":
                    member = inspect.getattr_static(thing, name, None)
                    yield from members(f"{path}.{name}", getattr(member, "__func__", member))


def python():
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            yield from members(f"{package.__name__}.{name}", getattr(package, name))


def commands(command=None, path="eshkol-port"):
    command = command or _application()
    yield path
    for each in command.params:
        yield from (f"{path} {flag}" for flag in (*each.opts, *each.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def eshkol():
    catalogue = Catalogue(Interpreter(registry.installed()).new_module(Source("", "")))
    for module, bindings in catalogue.modules.items():
        for name, binding in bindings.items():
            yield f"{module} {' '.join(catalogue.entry(name, binding).usage.split())}"


def c():
    header = (resources.files("eshkol_qllm") / "eshkol_qllm.h").read_text("utf-8")
    return re.findall(r"\b(?:eshkol|ESHKOL)_\w+", header)


def surface():
    plugins = registry.installed()
    parts = {
        "c": c(),
        "command": commands(),
        "eshkol": eshkol(),
        "limit": limits.BY_NAME,
        "plugin": (f"{x.kind} {x.name}" for x in plugins.entries if plugins.is_built_in(x.plugin)),
        "python": python(),
    }
    return {f"{kind} {line}" for kind, lines in parts.items() for line in lines}


def pinned():
    return set(PINNED.read_text("utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())), "utf-8")
