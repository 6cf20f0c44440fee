"""`plugins`."""

from __future__ import annotations

from eshkol_port import registry
from eshkol_port.cli.terminal import note, show_table


def plugins() -> None:
    """List what each installed plugin provides."""
    installed = registry.installed()
    show_table(
        [
            ("PLUGIN", "KIND", "NAME", "FILES"),
            *((e.plugin, e.kind, e.name, " ".join(e.suffixes)) for e in installed.entries),
        ]
    )
    for name, problem in installed.broken.items():
        note(f"the plugin {name} cannot load: {problem}")
