"""`check`: shapes, dtypes, effects and ownership, before anything runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eshkol_lang.errors import EshkolError, counted
from eshkol_port import registry
from eshkol_port.cli.options import Allow, Json, flag, is_program, permissions
from eshkol_port.cli.terminal import FAILED, quietly, show_result

if TYPE_CHECKING:
    from eshkol_lang.checking.findings import Findings


def check(
    target: Annotated[
        Path, typer.Argument(metavar="DIR|PROGRAM.esk", help="A model folder, or a program.")
    ],
    strict: Annotated[bool, flag("--strict", "Fail on a warning too.")] = False,
    as_json: Json = False,
    allow: Allow = "",
) -> None:
    """Find wrong shapes, dtypes, effects and moves, without computing anything.

    Example: eshkol-port check port
    """
    from eshkol_port.model.checking import check_folder
    from eshkol_port.model.folder import is_model_source

    with quietly():
        if is_model_source(target) or not is_program(target):
            findings = check_folder(
                target.parent if is_program(target) else target, permissions(allow)
            )
        else:
            findings = _check_program(target)
    show_result(as_json, _as_json(findings), _as_text(findings))
    if findings.of("error") or (strict and findings.of("warning")):
        raise typer.Exit(FAILED)


def _check_program(path: Path) -> Findings:
    import jax

    from eshkol_lang.checking.programs import check_program
    from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk, read_file

    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    source = read_file(path)
    with jax.enable_x64(True):
        return check_program(interpreter, source, interpreter.builtin_at(path))


def _as_text(findings: Findings) -> str:
    errors, warnings, unchecked = (
        findings.of("error"),
        findings.of("warning"),
        findings.of("unchecked"),
    )
    parts = [*map(str, errors), *(each.described("warning") for each in warnings)]
    rows = [f"  {name} : {{{' '.join(effects)}}}" for name, effects in findings.rows.items()]
    skipped = [
        f"  {each.span}: {each.message}" if each.span else f"  {each.message}" for each in unchecked
    ]
    parts += [
        "\n".join([title, *lines])
        for title, lines in (("Effects:", rows), ("Not checked:", skipped))
        if lines
    ]
    counts = [counted(len(errors), "error") if errors else "No errors"]
    counts += [counted(len(warnings), "warning")] if warnings else []
    return "\n\n".join([*parts, ", ".join(counts) + "."])


def _as_json(findings: Findings) -> dict[str, Any]:
    def described(problem: EshkolError) -> dict[str, Any]:
        span = problem.span
        place = {"file": span.source.name, "line": span.line, "column": span.column} if span else {}
        return {"code": problem.code, "message": problem.message, "values": problem.label, **place}

    return {
        "errors": [*map(described, findings.of("error"))],
        "warnings": [*map(described, findings.of("warning"))],
        "unchecked": [*map(described, findings.of("unchecked"))],
        "effects": findings.rows,
    }
