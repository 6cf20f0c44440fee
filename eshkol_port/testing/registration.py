"""The contracts of a plugin as a whole, and of a command."""

from __future__ import annotations

import inspect
import os
import subprocess
import sys
from importlib import metadata

from eshkol_lang.errors import listing
from eshkol_port import auditing, registry
from eshkol_port.cli import app
from eshkol_port.testing.contracts import contract, judging, require

__tracebackhide__ = True

_OWN_COMMANDS = [*app._COMMANDS, "plugins"]
_HEAVY = {"jax", "matplotlib", "numpy", "onnx", "torch"}


def check_plugin(name: str) -> None:
    """Check that it registers lightly, that all it names loads, and that none of it clashes."""
    with judging(f"the plugin {name}"):
        plugins = registry.installed()
        require(name in plugins.names, f"is not installed. These are: {listing(plugins.names, 99)}")
        problems = auditing.problems(plugins, _OWN_COMMANDS, loading=[name])
        messages = [each.error.message for each in problems if each.plugin == name]
        require(not messages, "has problems:\n" + "\n".join(messages))
        require(any(entry.plugin == name for entry in plugins.entries), "registers nothing")
        for point in metadata.entry_points(group=registry.GROUP, name=name):
            _require_light(point.module)


def check_command(name: str) -> None:
    """Check that Typer takes the command, that it has help, and that its module is light."""
    with contract("command", name) as entry:
        command = auditing.command_named(name, registry.installed(), _OWN_COMMANDS)
        require(inspect.getdoc(command), "needs a docstring, which is its --help")
        _require_light(entry.target.partition(":")[0])


def _require_light(module: str) -> None:
    """Every command imports it, even `--help`. Only a new process shows what that brings in."""
    code = "import importlib, sys; importlib.import_module(sys.argv[1]); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code, module], env=environment, capture_output=True, text=True
    )
    require(done.returncode == 0, f"cannot be imported in a new process:\n{done.stderr}")
    heavy = sorted(_HEAVY.intersection(done.stdout.split()))
    require(not heavy, f"slows every command, because {module} imports {listing(heavy)}")
