"""Outputs are whole, whatever stops a run and whoever else is writing."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import eshkol_port
from eshkol_port import EshkolError
from eshkol_port.files import disk, output
from eshkol_port.model import folder as model_folder
from support.models import handwritten, normal

# It writes two files, and dies just before its Nth request of the operating system.
DYING = """
import itertools, os, signal, sys
from pathlib import Path
from eshkol_port.files import disk, output

kind, last = sys.argv[1], int(sys.argv[2])
requests = itertools.count()

def die_in_turn(event, _):
    if event.startswith(("os.", "open", "ctypes.")) and next(requests) == last:
        os.kill(os.getpid(), signal.SIGKILL)

if kind == "folder without exchange":
    disk.exchanged = lambda *_: False
sys.addaudithook(die_in_turn)
if kind.startswith("folder"):
    with output.new_folder(Path("out"), force=True, replaceable=Path.is_dir) as draft:
        for name in "ab":
            (draft / name).write_text("new")
else:
    with output.new_file(Path("out/a"), force=True) as draft:
        for name in "ab" if kind == "pair" else "a":
            draft.with_name(name).write_text("new")
"""


def write(target, text, force=False):
    with output.new_folder(target, force=force, replaceable=Path.is_dir) as draft:
        for name in "ab":
            (draft / name).write_text(text)


def contents(folder):
    return tuple(each.read_text() for each in sorted(folder.glob("[ab]")))


def states_after_kills(kind, tmp_path):
    for last in itertools.count():
        write((home := tmp_path / str(last)) / "out", "old")
        status = subprocess.call([sys.executable, "-c", DYING, kind, str(last)], cwd=home)
        yield home
        if status != -signal.SIGKILL:
            assert status == 0
            return


@pytest.mark.full
@pytest.mark.parametrize(("kind", "new"), [("folder", ("new", "new")), ("file", ("new", "old"))])
def test_a_kill_at_any_point_leaves_the_old_output_or_the_new(kind, new, tmp_path):
    seen = set()
    for home in states_after_kills(kind, tmp_path):
        seen.add(contents(home / "out"))
        output.check_file(home / "out" / "a" if kind == "file" else home / "next", force=True)
        assert not list(home.rglob(".eshkol-port-*/*")), "the next run clears up"
    assert seen == {("old", "old"), new}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["folder without exchange", "pair"])
def test_where_one_step_cannot_do_it_a_kill_mixes_and_loses_nothing(kind, tmp_path):
    for home in states_after_kills(kind, tmp_path):
        for place in (home, home / "out")[: 1 + (kind == "pair")]:
            output.check_file(place / "next", force=False)
        if (home / "out" / "a").exists():
            assert contents(home / "out") in (("old", "old"), ("new", "new"))
        else:
            old = [x.name for x in home.rglob("[ab]") if x.read_text() == "old"]
            assert sorted(old) == ["a", "b"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_force_replaces_a_folder_and_leaves_nothing_else(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(disk, "exchanged", lambda *_: False)
    write(tmp_path / "out", "old")
    write(tmp_path / "out", "new", force=True)
    assert (contents(tmp_path / "out"), [x.name for x in tmp_path.iterdir()]) == (
        ("new", "new"),
        ["out"],
    )


def test_force_keeps_a_files_mode_and_the_folders_beside_it(tmp_path):
    write(tmp_path / ".eshkol-port-cache", "mine")
    (tmp_path / "file").touch(0o600)
    with output.new_file(tmp_path / "file", force=True) as draft:
        draft.write_text("new")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    assert contents(tmp_path / ".eshkol-port-cache") == ("mine", "mine")


def test_a_failure_keeps_the_old_output_and_makes_no_folders(tmp_path):
    write(tmp_path / "out", "old")
    for target in ("out", "deep/er/out"):
        new = output.new_folder(tmp_path / target, force=True, replaceable=Path.is_dir)
        with pytest.raises(KeyboardInterrupt), new:
            raise KeyboardInterrupt
    assert (contents(tmp_path / "out"), [x.name for x in tmp_path.iterdir()]) == (
        ("old", "old"),
        ["out"],
    )


def test_of_two_runs_for_one_name_the_later_to_finish_is_refused(tmp_path):
    def slow_file():
        with output.new_file(tmp_path / "file", force=False) as draft:
            draft.write_text("slow")
            (tmp_path / "file").write_text("quick")

    def slow_folder():
        with output.new_folder(tmp_path / "out", force=False, replaceable=Path.is_dir) as draft:
            (draft / "a").write_text("slow")
            write(tmp_path / "out", "quick")

    for slow in (slow_file, slow_folder):
        with pytest.raises(EshkolError, match="already exists"):
            slow()
    assert ((tmp_path / "file").read_text(), *contents(tmp_path / "out")) == ("quick",) * 3


def test_force_spares_a_folder_of_other_files_that_appeared_meanwhile(tmp_path):
    def slow():
        with output.new_folder(tmp_path / "out", force=True, replaceable=lambda _: False):
            write(tmp_path / "out", "mine")

    with pytest.raises(EshkolError, match="is not a model folder"):
        slow()
    assert contents(tmp_path / "out") == ("mine", "mine")


def test_many_runs_at_once_all_succeed_and_one_is_left_whole(tmp_path):
    target = tmp_path / "à b" / "c" / "out"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write(target, str(n), force=True), range(40)))
    first, second = contents(target)
    assert first == second
    assert not list(tmp_path.rglob(".eshkol-port-*"))


def test_a_model_that_is_replaced_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    def model(name, body, w):
        (tmp_path / name).mkdir()
        return handwritten(tmp_path / name, f"(define (forward p) {body})", w=w)

    old, new = model("old", "p.w", normal(2)), model("new", "(- p.w)", w := normal(3))
    pending, read_file = [eshkol_port.load(new)], model_folder.read_file

    def read_and_replace(path):
        source = read_file(path)
        while pending:
            pending.pop().save(old, force=True)
        return source

    monkeypatch.setattr(model_folder, "read_file", read_and_replace)
    assert eshkol_port.load(old)({})["output"].tolist() == (-w).tolist()


def test_the_working_folder_can_be_the_output(cli, tiny, tmp_path, monkeypatch):
    assert "cd ." not in cli("import tiny.onnx -o other").err
    (tmp_path / "here").mkdir()
    monkeypatch.chdir("here")
    for line in ("import ../tiny.onnx -o .", "import ../tiny.onnx -o . --force"):
        assert "run: cd ." in cli(line).err
        assert Path("model.esk").read_text() == (tiny / "model.esk").read_text()


def test_a_device_or_a_pipe_is_never_replaced(cli, tiny):
    os.mkfifo("pipe.onnx")
    assert "is a device or a pipe" in cli("export tiny -o pipe.onnx --force").err
    assert "is a pipe or a device" in cli("import pipe.onnx -o port").err


@pytest.mark.exhaustive
def test_two_commands_work_at_once_in_an_odd_place_and_with_no_home(tiny, tmp_path):
    (place := tmp_path / "mes modèles (été)").mkdir()
    (tmp_path / "tiny.onnx").rename(place / "petit modèle")
    (tmp_path / "home").touch()  # Unlike a folder's mode, this stops root too.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ESHKOL", "XDG"))}

    def run(*arguments):
        command = [sys.executable, "-m", "eshkol_port", *arguments]
        home = {"HOME": str(tmp_path / "home")}
        done = subprocess.run(command, cwd=place, env=environment | home, capture_output=True)
        assert done.returncode == 0, done.stderr

    def work(name):
        run("import", "petit modèle", "-o", "à deux/même", "--force")
        run("export", "à deux/même", "-o", f"sortie {name}.onnx", "--verify")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, "éè"))
    assert len(list(place.glob("sortie ?.onnx"))) == 2
