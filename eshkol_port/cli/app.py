"""The commands put together, and how their errors become messages and exit statuses."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from eshkol_lang.errors import EshkolError
from eshkol_port.cli import (
    check,
    describe,
    export,
    fmt,
    importing,
    insight,
    limits,
    plugins,
    quantize,
    repl,
    run,
    train,
    verify,
)
from eshkol_port.cli.starting import needing_jax
from eshkol_port.cli.terminal import FAILED, REFUSED, note, tell
from eshkol_port.tuning import tune

_COMMANDS: dict[str, Callable[..., None]] = {
    "import": importing.import_,
    "run": run.run,
    "check": check.check,
    "verify": verify.verify,
    "train": train.train,
    "quantize": quantize.quantize,
    "export": export.export,
    "graph": insight.graph,
    "profile": insight.profile,
    "debug-gradients": insight.debug_gradients,
    "diff": insight.diff,
    "repl": repl.repl,
    "fmt": fmt.fmt,
    "inspect": describe.inspect,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 done, 1 a check failed, 2 input refused."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _minding_the_shell():
            _application()(arguments, prog_name="eshkol-port")
    except SystemExit as stop:
        return int(stop.code or 0)
    except EshkolError as error:
        tell(str(error))
        return FAILED if error.code == "training" else REFUSED
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        tell(str(EshkolError("memory", "out of memory", hint="try a smaller batch")))
        return REFUSED
    return 0


@contextmanager
def _minding_the_shell() -> Iterator[None]:
    """After `-o .` the shell is still in the old folder, which looks empty."""
    before = _working_folder()
    try:
        yield
    finally:
        if _working_folder() != before:
            note("the working folder was replaced; to see the new one, run: cd .")


def _working_folder() -> int | None:
    return Path().stat().st_ino if os.path.exists(".") else None


def _application() -> Any:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    own = {name: x if x is fmt.fmt else needing_jax(x) for name, x in _COMMANDS.items()}
    plugins.add_commands(app, own)
    limits.add_option(group := typer.main.get_command(app))
    return group


def _show_version(asked: bool) -> None:
    if asked:
        print(f"eshkol-port {metadata.version('eshkol-port')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version.", callback=_show_version, is_eager=True, metavar=""
        ),
    ] = False,
) -> None:
    """Port a model to Eshkol source, verify it, train it on XLA, and export it.

    Example: eshkol-port import model.onnx -o port
    """
    tune()
