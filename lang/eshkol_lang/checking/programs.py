"""The check of a program or of a module."""

from __future__ import annotations

from eshkol_lang.checking.checker import Checker
from eshkol_lang.checking.findings import Findings
from eshkol_lang.errors import Source
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.library.scheme.port_kinds import standard_input
from eshkol_lang.library.standard import BuiltinModule


def check_program(
    interpreter: Interpreter, source: Source, builtin: BuiltinModule | None = None
) -> Findings:
    """The file of a `builtin` module also sees the names that Python gives it."""
    checker = Checker(interpreter)
    if builtin:
        interpreter.find_source = lambda name, requirer: None
    module = (
        interpreter.furnished(builtin, source)[0] if builtin else interpreter.new_module(source)
    )
    with checker.running(), standard_input():
        interpreter.run_as_program(source, module)
        checker.trials.try_all()
    return checker.findings
