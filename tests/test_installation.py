"""The package as users install it, away from the checkout, and plugins installed beside it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from support.plugins import ACME

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]
UV = sys.executable, "-m", "uv"


def run(*command, cwd):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Commit the working tree to a repository of its own, so that edits are tested too."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "eshkol-demo*")
    copy = shutil.copytree(ROOT, folder / "repository", ignore=ignored)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return f"git+{copy.as_uri()}"


class Environment:
    def __init__(self, folder, package):
        self.folder, self.programs = folder, folder / ".venv" / "bin"
        run(*UV, "venv", "--python", sys.executable, cwd=folder)
        self.install(package(folder))

    def install(self, *packages):
        run(*UV, "pip", "install", "--python", self.programs / "python", *packages, cwd=self.folder)

    def run(self, line):
        program, *arguments = line.split()
        return run(self.programs / program, *arguments, cwd=self.folder)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("fresh"), wheel)


def test_the_demo_runs_once_installed(fresh):
    assert "Passed" in fresh.run("eshkol-port demo")
    assert (fresh.folder / "eshkol-demo" / "tuned.onnx").is_file()


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_tutorial_works_once_installed(package, tmp_path):
    programs, page = Environment(tmp_path, package).programs, ROOT / "docs" / "tutorial.md"
    (work := tmp_path / "work").mkdir()
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "sh":
            run("bash", "-ec", f'PATH="{programs}:$PATH"\n{text}', cwd=work)
        elif language == "python":  # The last step uses only PyTorch, which the tests have already.
            run(sys.executable if "torch" in text else programs / "python", "-c", text, cwd=work)
        else:
            (work / text.split()[1]).write_text(text, "utf-8")
    assert (work / "tuned.onnx").is_file()


def test_a_new_plugin_installs_and_passes_its_own_tests(fresh):
    fresh.run("eshkol-port plugins new my-plugin")
    fresh.install("-e", "./my-plugin[test]")
    assert "4 passed" in fresh.run("pytest my-plugin")


def test_a_third_party_adds_an_op_a_manifold_an_optimizer_and_a_format(fresh, rng):
    sources = "".join(path.read_text() for path in ACME.rglob("*.py"))
    assert set(re.findall(r"(?:from|import) (eshkol\S*)", sources)) == {"eshkol_port.plugin"}
    fresh.install(shutil.copytree(ACME, fresh.folder / "acme-source"))
    listed = json.loads(fresh.run("eshkol-port plugins --json"))["plugins"]
    (acme,) = (each for each in listed if each["name"] == "acme")
    assert (acme["distribution"], acme["version"], acme["problems"]) == ("acme", "1.2", [])

    w, x = rng.uniform(0.5, 1, (3, 2)), np.float32(rng.normal(size=(16, 3)))
    target = np.float32(rng.uniform(0, 0.1, 16))
    (fresh.folder / "m.acme").write_text(json.dumps({"w": w.tolist()}))
    np.savez(fresh.folder / "data.npz", x=x, target=target)
    fresh.run("eshkol-port import m.acme -o port")
    checks = json.loads(fresh.run("eshkol-port verify port --gradients --json"))["checks"]
    passed = {(each["kind"], each["name"]) for each in checks if each["status"] == "pass"}
    assert {("value", "length"), ("gradient", "w")} <= passed
    steps = "--loss mse --optimizer acme-descent --lr 0.5 --steps 3 --batch-size 16"
    fresh.run(f"eshkol-port train port --data data.npz {steps} -o tuned")
    fresh.run("eshkol-port export tuned -o tuned.acme")
    fresh.run("eshkol-port export tuned -o tuned.onnx --verify")

    for _ in range(3):  # The same steps, from the formulas.
        length = np.linalg.norm(y := x @ w, axis=-1)
        w = w * np.exp(-0.5 * w * (x.T @ (y * (2 * (length - target) / length / 16)[:, None])))
    tuned = json.loads((fresh.folder / "tuned.acme").read_text())["w"]
    np.testing.assert_allclose(tuned, w, rtol=1e-5)
    session = onnxruntime.InferenceSession(fresh.folder / "tuned.onnx")
    (found,) = session.run(None, {"x": x[:5]})
    np.testing.assert_allclose(found, np.linalg.norm(x[:5] @ w, axis=-1), rtol=1e-4)
