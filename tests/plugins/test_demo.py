import re
import shlex
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("quickly_compiled")


@pytest.mark.full
def test_the_demo_learns_its_task_and_prints_commands_that_can_be_repeated(cli):
    Path("eshkol-demo").mkdir()
    outcome = cli("demo")
    assert outcome.status == 0
    assert int(re.search(r"gets (\d+)% of them right", outcome.out)[1]) > 90
    commands = [shlex.split(line) for line in re.findall(r"\$ eshkol-port (.*)", outcome.out)]
    assert {words[0] for words in commands} == {"import", "verify", "train", "run", "export"}
    assert cli("", *commands[-1], "--force").out == "Wrote eshkol-demo-2/tuned.safetensors.\n"
