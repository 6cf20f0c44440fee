"""The package as users install it, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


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


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.exhaustive)])
def test_the_demo_runs_once_installed(package, tmp_path):
    uv = sys.executable, "-m", "uv"
    run(*uv, "venv", "--python", sys.executable, cwd=tmp_path)
    python = tmp_path / ".venv" / "bin" / "python"
    run(*uv, "pip", "install", "--python", python, package(tmp_path), cwd=tmp_path)
    assert "Passed" in run(python.with_name("eshkol-port"), "demo", cwd=tmp_path)
    assert (tmp_path / "eshkol-demo" / "tuned.onnx").is_file()
