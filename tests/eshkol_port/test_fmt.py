import io
import stat
from pathlib import Path

import numpy as np
import pytest

from eshkol_port.porting.skeleton import port_weights

UNTIDY, TIDY = "(f   x) ; note", "(f x) ; note\n"


def write(name, text=UNTIDY):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_folder_is_rewritten_only_where_it_changes(cli):
    untidy, tidy = write("src/deep/a.esk"), write("src/b.esk", TIDY)
    others = write("src/model.json"), write("src/.venv/c.esk")
    untidy.chmod(0o750)
    inode = tidy.stat().st_ino
    outcome = cli("fmt src", untidy)
    assert (outcome.status, outcome.out) == (0, f"Formatted {untidy}.\n")
    assert (untidy.read_text(), stat.S_IMODE(untidy.stat().st_mode)) == (TIDY, 0o750)
    assert tidy.stat().st_ino == inode
    assert [path.read_text() for path in others] == [UNTIDY, UNTIDY]


def test_a_link_is_followed_only_when_it_is_named(cli):
    outside, link = write("outside.esk"), write("src/a.esk").with_name("link.esk")
    link.symlink_to(outside.resolve())
    cli("fmt src")
    assert outside.read_text() == UNTIDY
    cli("fmt", link)
    assert link.is_symlink()
    assert outside.read_text() == TIDY


def test_check_lists_what_would_change_and_changes_nothing(cli):
    untidy, _ = write("a.esk"), write("b.esk", TIDY)
    outcome = cli("fmt --check .")
    assert (outcome.status, outcome.out) == (1, "a.esk\n")
    assert untidy.read_text() == UNTIDY
    assert cli("fmt --check b.esk").status == 0


@pytest.mark.parametrize(("line", "expected"), [("-", (0, TIDY)), ("--check -", (1, "<stdin>\n"))])
def test_a_dash_reads_standard_input(line, expected, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(UNTIDY.encode())))
    outcome = cli(f"fmt {line}")
    assert (outcome.status, outcome.out) == expected


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("broken.esk", "this ( is never closed\n  --> broken.esk:2:1"),
        ("missing.esk", "cannot read missing.esk"),
        ("model.json", "model.json is not named as Eshkol source"),
        ("-", "cannot be mixed"),
    ],
)
def test_one_refused_path_leaves_every_file_as_it_was(path, message, cli):
    good, _, _ = write("a.esk"), write("broken.esk", "\n(f"), write("model.json", "{}")
    outcome = cli("fmt a.esk", path)
    assert outcome.status == 2
    assert message in outcome.err
    assert good.read_text() == UNTIDY


def test_a_fresh_port_is_already_formatted(cli, tiny):
    write("weights.esk", port_weights([("w", np.zeros(2))]).sources["model.esk"])
    assert cli("fmt --check weights.esk", tiny).status == 0
