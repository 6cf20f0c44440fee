"""The examples in the README and in docs/ run, and the links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk
from eshkol_lang.syntax.reader import read
from eshkol_lang.syntax.writer import write
from eshkol_onnx_ops import manual
from eshkol_port import registry
from eshkol_qllm import new_model
from support.stand_in_hub import serving

pytestmark = pytest.mark.usefixtures("quickly_compiled")

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("[A-Z]*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SLOW = (
    *("frameworks.md", "hub.md", "ode.md", "probability.md", "qllm.md", "soft.md", "symbolic.md"),
    *("insight.md", "long-runs.md", "quantization.md", "training.md", "tutorial.md"),
    "verification.md",
)


def run_scheme(text):
    """A comment `; => value` after a form says what `write` prints for it."""
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    module = interpreter.new_module(source := Source("example", text))
    for form in read(source):
        value = interpreter.run(Source("example", form.span.text), module)
        if claim := re.match(r"\s*; => (.*)", text[form.span.end :]):
            assert write(value) == claim[1], form.span.text


@pytest.fixture
def surroundings(page, tiny, tmp_path):
    """The page on the hub pushes, and so it gets a stand-in."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if page.name != "hub.md":
        yield
        return
    with serving(tmp_path / "hub") as hub:
        hub.add("acme/classifier", {"onnx/model.onnx": (tmp_path / "tiny.onnx").read_bytes()})
        yield


@pytest.mark.usefixtures("surroundings")
@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=[pytest.mark.full] * (p.name in SLOW)) for p in PAGES]
)
def test_the_examples_run(page, cli, tiny, evaluate):
    Path("tiny.onnx").rename("model.onnx")
    data = np.load(Path("data.npz").rename("train.npz"))
    np.savez("inputs.npz", input_ids=data["input_ids"], attention_mask=data["attention_mask"])
    sizes = dict.fromkeys(["dim", "hidden_dim", "vocab_size", "max_seq_len"], 6)
    new_model(sizes | {"num_heads": 1, "num_layers": 1}).export("qllm.safetensors")
    np.savez("tokens.npz", input_ids=data["input_ids"] % 6, target=data["input_ids"] % 5)
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        text = text.replace("\\\n", "") if language == "sh" else text
        if language == "python":
            exec(compile(text, page.name, "exec", dont_inherit=True), {})
        elif named := re.match(r"(?:#|/\*|;;) ([\w/]+\.(?:toml|c|esk))\b", text):
            Path(named[1]).write_text(text, "utf-8")
        elif language == "scheme":
            run_scheme(text)
        elif shown := re.match(r"\$ eshkol-port (.*)\n", text):
            assert cli(shown[1]).out == text[shown.end() :]
        for old, new in re.findall(r"^mv (\S+) (\S+)$", text, re.MULTILINE):
            Path(old).rename(new)
        for line in re.findall(r"^(?:cc |\./example).*", text, re.MULTILINE):
            if not shutil.which("cc"):
                pytest.skip("needs a C compiler, cc")
            subprocess.run(shlex.split(line, comments=True), check=True)
        for line in re.findall("^eshkol-port (.*)", text, re.MULTILINE) if language == "sh" else ():
            command, _, file = line.partition(" > ")
            outcome = cli("", *shlex.split(command, comments=True))
            assert outcome.status == 0, outcome.err
            if file:
                Path(file).write_text(outcome.out, "utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (target or page.name)).read_text("utf-8")
        headings = [
            re.sub("[`,]", "", each).lower().replace(" ", "-")
            for each in re.findall("^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings


def test_the_table_of_onnx_operators_is_up_to_date():
    page = (ROOT / "docs" / "onnx.md").read_text("utf-8")
    assert "| Abs |" in page
    assert manual.with_table(page) == page, "run make reference"
