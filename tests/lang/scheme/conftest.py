import jax
import pytest

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk
from eshkol_lang.syntax.writer import write


@pytest.fixture
def written(evaluate):
    """Evaluate Eshkol text, and return its value as `write` prints it."""
    return lambda text: write(evaluate(text))


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    """Run a program with every permission in an empty folder, and return its output."""
    monkeypatch.chdir(tmp_path)

    def run(text):
        interpreter = Interpreter(allow=PERMISSIONS, find_source=find_on_disk)
        with jax.enable_x64(True):
            assert interpreter.run_program(Source("main.esk", text)) == 0
        return capsys.readouterr().out

    return run
