"""What every command has: an example, JSON, completion, and manners at a terminal."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_port.cli.app import _application
from support.models import run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

APPLICATION = _application()
REPORTING_NOTHING = {"demo", "generate-model-card", "graph", "header", "repl"}
COLOUR = re.compile(r"\x1b\[[\d;]*(?<!\d)[349]\d[\d;]*m")


def leaves(group, path=()):
    for name, command in group.commands.items():
        yield pytest.param((*path, name), command, id=" ".join((*path, name)))
        if hasattr(command, "commands"):
            yield from leaves(command, (*path, name))


@pytest.mark.parametrize(("path", "command"), [*leaves(APPLICATION)])
def test_each_help_has_an_example_that_parses(path, command, cli):
    assert f"Example: eshkol-port {path[0]}" in " ".join(cli(" ".join(path), "--help").out.split())
    for example in re.findall(r"Example: eshkol-port (.*?)(?: >|\n\n|\Z)", command.help, re.DOTALL):
        words = shlex.split(example)
        assert tuple(words[: len(path)]) == path
        command.make_context(path[-1], words[len(path) :])
    has_json = any("--json" in each.opts for each in command.params)
    assert has_json or path[0] in REPORTING_NOTHING or path[1:]


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_results_come_as_json_and_nothing_else(cli, tiny):
    def facts(line):
        outcome = cli(line, "--json")
        assert outcome.status == 0, outcome.err
        return strictly(outcome.out)

    assert facts("import tiny.onnx -o port")["output"] == "port"
    feed = {name: x for name, x in np.load("data.npz").items() if name != "target"}
    logits = facts("run port --inputs data.npz")["outputs"]["logits"]
    assert_allclose(logits["values"], run_onnxruntime("tiny.onnx", feed)["logits"], 1e-4, 1e-6)
    assert len(facts("train port --data data.npz --steps 2 -o tuned")["losses"]) == 2
    quantized = facts("quantize port -o small")
    assert quantized["bytes_after"] < quantized["bytes_before"] / 2
    assert facts("export port -o weights.safetensors")["output"] == "weights.safetensors"
    Path("untidy.esk").write_text("(define   x 1)\n")
    assert facts("fmt untidy.esk") == {"changed": ["untidy.esk"]}


def command_line(*words, **options):
    return subprocess.Popen([sys.executable, "-m", "eshkol_port", *words], **options)


@pytest.mark.parametrize(
    ("typed", "offered"), [("pro", "profile"), ("train port --batch", "--batch-size")]
)
def test_a_shell_completes_commands_and_options(typed, offered):
    asked = {"_ESHKOL_PORT_COMPLETE": "complete_bash", "COMP_WORDS": f"eshkol-port {typed}"}
    asked["COMP_CWORD"] = str(len(typed.split()))
    process = command_line(env=os.environ | asked, stdout=subprocess.PIPE, text=True)
    assert process.communicate()[0].split() == [offered]


def at_a_terminal(*words, **variables):
    ours, theirs = os.openpty()
    plain = {name: x for name, x in os.environ.items() if name != "NO_COLOR"}
    environment = plain | {"TERM": "xterm-256color"} | variables
    process, shown = command_line(*words, env=environment, stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    with suppress(OSError):  # The other end has closed.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    return shown.decode()


@pytest.mark.full
@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
@pytest.mark.parametrize(("line", "word"), [("--help", "Commands"), ("inspect tiny", "inspecting")])
def test_a_terminal_gets_bars_and_colour_unless_it_declines_colour(line, word, cli, tiny):
    assert COLOUR.search(at_a_terminal(*line.split()))
    plain = at_a_terminal(*line.split(), NO_COLOR="1")
    assert word in plain
    assert not COLOUR.search(plain)
