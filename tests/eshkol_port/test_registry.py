from types import SimpleNamespace

import pytest

from eshkol_port import EshkolError
from eshkol_port.plugin import hookimpl
from eshkol_port.registry import Plugins


def plugin(target="math:sqrt"):
    @hookimpl
    def register(registry):
        registry.optimizer("lion", target)

    holder = type("Plugin", (SimpleNamespace,), {"__hash__": object.__hash__})
    return lambda: holder(register=register)


def test_the_built_in_plugins_are_found_by_entry_point_and_can_be_disabled(cli, monkeypatch):
    assert "adam" in cli("plugins").out
    monkeypatch.setenv("ESHKOL_PORT_DISABLE", "optim")
    assert "adam" not in cli("plugins").out


def test_a_broken_plugin_leaves_the_others_working():
    plugins = Plugins([("bad", lambda: 1 / 0), ("good", plugin())])
    assert plugins.find("optimizer", "lion").load()(4) == 2
    assert "ZeroDivisionError" in plugins.broken["bad"]


def test_two_plugins_with_one_name_are_both_named():
    with pytest.raises(EshkolError, match="a and b both provide"):
        Plugins([("a", plugin()), ("b", plugin("math:exp"))]).find("optimizer", "lion")


def test_a_target_is_imported_only_when_it_is_used():
    entry = Plugins([("a", plugin("absent_package:lion"))]).find("optimizer", "lion")
    with pytest.raises(EshkolError, match="absent_package"):
        entry.load()
