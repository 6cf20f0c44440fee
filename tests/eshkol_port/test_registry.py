"""Who provides what, broken plugins, clashes, and `plugins new`."""

import json
import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import Interpreter
from eshkol_port import EshkolError, load, registry, verify
from eshkol_port.manual.catalogue import Catalogue
from support.plugins import site_in

MODULE = (
    "from eshkol_port.plugin import BuiltinModule\nmodule = BuiltinModule(values={'answer': %d})"
)
COMMAND = "def hello():\n    '''Greet.'''\n    print('hello from', __name__)"


@pytest.fixture
def site(tmp_path):
    with site_in(tmp_path / "site") as site:
        yield site


def listed(cli):
    outcome = cli("plugins --json")
    assert outcome.status == 0
    return {each["name"]: each for each in json.loads(outcome.out)["plugins"]}


def evaluate(text):
    return Interpreter(registry.installed()).evaluate(text)


def test_the_built_in_plugins_are_found_by_entry_point_and_can_be_disabled(cli, monkeypatch):
    assert "adam" in cli("plugins").out
    assert not any(each["problems"] for each in listed(cli).values())
    monkeypatch.setenv("ESHKOL_PORT_DISABLE", "optim")
    assert "adam" not in cli("plugins").out


def test_a_setting_that_has_no_effect_is_told(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("ESHKOL_PORT_DISABLE", "optin,hub")
    told = cli("plugins").err
    assert (told.count("warning"), "did you mean optim?" in told) == (1, True)
    assert cli(f"plugins --json new mine -o '{tmp_path}/mine'").status == 2
    assert not (tmp_path / "mine").exists()


def test_the_list_says_who_provides_what(site, cli):
    site.add("one", "print('noise'); registry.exporter('x', 'math:exp', suffixes=['.X'])")
    assert re.search(r"one +one-dist 1.2 +exporter +x +\.x\n", cli("plugins").out)
    found = listed(cli)
    assert (found["one"]["distribution"], found["one"]["version"]) == ("one-dist", "1.2")
    assert [each["suffixes"] for each in found["one"]["provides"]] == [[".x"]]
    assert found["core"]["version"] == metadata.version("eshkol-port")


@pytest.mark.parametrize(
    ("source", "head", "reason"),
    [
        ("import absent_package", "", "ModuleNotFoundError"),
        ("def (", "", "SyntaxError"),
        ("raise SystemExit(3)", "", "SystemExit: 3"),
        ("def register(registry): pass", "", "marked with @hookimpl"),
        ("registry.optimizer('half', 'math:exp'); raise SystemExit(3)", None, "SystemExit: 3"),
        ("registry.exporter('x', 'math:exp', suffixes='.x')", None, "must be a list like"),
        ("registry.module('x', 'math:exp', prelude='name')", None, "must be a list of names"),
        ("registry.optimizer('x', print)", None, "package.module:name"),
    ],
)
def test_a_plugin_that_cannot_register_is_reported_and_left_out(source, head, reason, site, cli):
    site.add("bad", source, **({} if head is None else {"head": head}))
    site.add("good", "registry.command('hello', 'good.parts:hello')", COMMAND)
    assert cli("hello").out == "hello from good.parts\n"
    assert reason in cli("plugins").err
    assert listed(cli)["bad"]["provides"] == []
    with pytest.raises(EshkolError, match="says why bad cannot load"):
        registry.installed().find("optimizer", "half")


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ("import absent_package", "absent_package"),
        ("raise SystemExit(0)", "SystemExit"),
        ("1 / 0", "ZeroDivisionError"),
        ("", "no attribute 'hello'"),
        ("def hello(x: int | str): pass", "Typer refuses"),
        ("hello = 3", "Typer refuses"),
    ],
)
def test_a_command_that_cannot_work_says_why_and_the_rest_work(parts, reason, site, cli):
    site.add("bad", "registry.command('hello', 'bad.parts:hello')", parts)
    assert (cli("--help").status, cli("header").status, cli("header").err) == (0, 0, "")
    for line in "hello some --thing", "hello --help":
        outcome = cli(line)
        assert (outcome.status, reason in outcome.err, "plugin bad" in outcome.err) == (2, 1, 1)
    assert reason in listed(cli)["bad"]["problems"][0]


def test_a_target_is_imported_only_when_it_is_used(site, cli):
    site.add("bad", "registry.optimizer('lion', 'absent_package:lion')")
    entry = registry.installed().find("optimizer", "lion")
    with pytest.raises(EshkolError, match="absent_package"):
        entry.load()
    assert "absent_package" in cli("plugins").err


def test_help_does_without_a_module_that_cannot_load(site, capsys):
    site.add("bad", "registry.module('bad', 'absent_package:module')")
    catalogue = Catalogue(Interpreter(registry.installed()).new_module(Source("<test>", "")))
    assert "(require eshkol/geometry)" in catalogue.help("poincare-ball")
    assert "absent_package" in capsys.readouterr().err


def test_a_module_that_cannot_load_does_not_hide_a_misspelling(site):
    site.add("bad", "registry.module('bad', 'absent_package:module')")
    with pytest.raises(EshkolError, match="did you mean length"):
        evaluate("(lenght [])")


def test_export_and_verify_refuse_what_two_plugins_claim(site, cli, tiny):
    claims = "registry.exporter('x', 'math:exp', suffixes=['.onnx'])\n"
    site.add("rival", claims + "registry.reference('x', 'math:exp', accepts=callable)")
    assert "export-onnx and rival both" in cli("export tiny -o out.onnx").err
    with pytest.raises(EshkolError, match="references and rival both"):
        verify(load(tiny), lambda **_: 0)


def test_a_test_that_raises_counts_as_no(site, cli, tiny):
    tests = "recognises=lambda head: 1 / 0, accepts=lambda thing: exit(1)"
    site.add("bad", f"registry.importer('bad', 'math:exp', {tests})")
    outcome = cli("import tiny.onnx -o again")
    assert (outcome.status, outcome.err.count("`recognises` that fails: Zero")) == (0, 1)
    assert registry.installed().for_object("importer", 3) is None
    assert [("recognises" in x, "accepts" in x) for x in listed(cli)["bad"]["problems"]] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize(
    ("claim", "use", "subject"),
    [
        ("optimizer('x', 'math:exp')", lambda p: p.find("optimizer", "x"), "the optimizer x"),
        ("module('m', __name__ + '.parts:module')", lambda _: evaluate("(require m)"), "module m"),
        (
            "exporter(__name__, 'math:exp', suffixes=['.x'])",
            lambda plugins: plugins.exporter_for(Path("model.X")),
            "the exporter for files that end in .x",
        ),
        (
            "module(__name__, __name__ + '.parts:module', prelude=['answer'])",
            lambda _: evaluate("(+ answer 1)"),
            "the name answer",
        ),
    ],
)
def test_a_clash_names_both_when_used_and_in_the_list(claim, use, subject, site, cli, monkeypatch):
    site.add("one", f"registry.{claim}", MODULE % 1)
    site.add("two", f"registry.{claim}", MODULE % 2)
    with pytest.raises(EshkolError, match=f"plugins one and two both provide .*{subject}"):
        use(registry.installed())
    assert cli("plugins").err.count("one and two both provide") == 1
    assert all(subject in listed(cli)[name]["problems"][0] for name in ("one", "two"))
    monkeypatch.setenv("ESHKOL_PORT_DISABLE", "two")
    use(registry.installed())


def test_source_can_settle_a_name_that_two_preludes_have(site):
    for number, name in enumerate(["one", "two"], 1):
        claim = f"registry.module('{name}', '{name}.parts:module', prelude=['answer'])"
        site.add(name, claim, MODULE % number)
    assert (evaluate("(require two) answer"), evaluate("(define answer 3) answer")) == (2, 3)


@pytest.mark.parametrize(
    ("claim", "file", "rivals"),
    [
        ("suffixes=['.onnx']", "tiny.onnx", "import-onnx and rival"),
        ("recognises=lambda head: head[:1] == b'\\x08'", "tiny.onnx", "import-onnx and rival"),
        ("suffixes=['.json']", "m.json", "import-qllm and rival"),
    ],
)
def test_a_file_that_two_importers_claim_needs_a_choice(claim, file, rivals, site, cli, tiny):
    site.add("rival", f"registry.importer('rival', 'math:exp', {claim})")
    Path("m.json").write_text("{}")
    outcome = cli(f"import {file} -o again")
    assert (outcome.status, rivals in outcome.err, "--from" in outcome.err) == (2, True, True)
    assert cli("import tiny.onnx --from onnx -o again").status == 0


def test_a_format_of_a_plugin_may_be_compressed(site, cli):
    parts = "from eshkol_port.plugin import *\ndef read(path): raise EshkolError('file', 'reached')"
    site.add("one", "registry.importer('z', 'one.parts:read', suffixes=['.z'])", parts)
    Path("m.z").write_bytes(b"\x1f\x8b...")
    assert "reached" in cli("import m.z -o port").err


def test_a_command_that_two_claim_is_refused(site, cli):
    site.add("one", "registry.command('hello', 'one.parts:hello')", COMMAND)
    names = "'hello', 'fmt', 'plugins'"
    site.add("two", f"for x in {names}: registry.command(x, 'two.parts:hello')", COMMAND)
    assert "one and two both provide the command hello" in cli("hello").err
    assert (cli("fmt a").status, "core and two both provide" in cli("fmt a").err) == (2, True)
    assert len(listed(cli)["two"]["problems"]) == 3


def test_a_plugin_cannot_take_the_name_of_another(site, cli):
    site.add("other", "registry.optimizer('x', 'math:exp')", point="optim")
    assert {"optim", "optim@other-dist"} <= listed(cli).keys()
    assert registry.installed().find("optimizer", "adam").plugin == "optim"


def test_a_new_plugin_passes_its_own_tests(site, cli):
    assert cli("plugins new my-plugin").status == 0
    project = tomllib.loads(Path("my-plugin/pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"eshkol_port": {"my-plugin": "my_plugin"}}
    site.copy(Path("my-plugin/src/my_plugin"), "my-plugin")
    exec(Path("my-plugin/tests/test_my_plugin.py").read_text(), names := {})
    assert [test() for name, test in names.items() if name.startswith("test_")] == [None] * 4
    assert evaluate("(require my-plugin/ops) (squareplus 1.5)") == 2


@pytest.mark.parametrize(
    "name",
    [
        *("../up", "a/b", "My", "1st", "a-", "a b", "é", "", "a\n", "x" * 65),
        *("class", "json", "numpy", "eshkol-port", "ml-dtypes", "optim", "core", "eshkol"),
    ],
)
def test_a_bad_name_is_refused(name, cli, tmp_path):
    outcome = cli("plugins new", name)
    assert (outcome.status, "my-plugin" in outcome.err, [*tmp_path.iterdir()]) == (2, True, [])


def test_a_new_plugin_replaces_nothing(cli):
    assert cli("plugins new first -o here").status == 0
    assert "already exists" in cli("plugins new second -o here").err
    assert [path.name for path in Path("here/src").iterdir()] == ["first"]
