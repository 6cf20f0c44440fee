"""The reference pages. `python -m eshkol_port.manual.reference DIR` writes them."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path

from eshkol_lang.errors import Source
from eshkol_lang.evaluator.scope import Binding
from eshkol_lang.interpreter import Interpreter
from eshkol_port import registry
from eshkol_port.manual.catalogue import EVERY_FILE, Catalogue

_PREFACE = """# Reference

These pages are generated from the definitions by `make reference`. In a usage, `[x]` may be left
out, `[x 1]` has a default, `:k` names an option, and `…` repeats. After `:` come the
[effects](../effects.md) that a call may perform, besides those of the procedures that it is given.
The [language manual](../language.md) explains the whole.

| Page | Names |
| --- | --- |
"""


def pages() -> dict[str, str]:
    """Return the text of each page by its file's name."""
    catalogue = Catalogue(Interpreter(registry.installed()).new_module(Source("<reference>", "")))
    found, index = {}, _PREFACE
    for module, bindings in catalogue.modules.items():
        title = "In every file" if module == EVERY_FILE else f"`(require {module})`"
        file = f"{module.replace('/', '-')}.md"
        found[file] = f"# {title}\n{_tables(catalogue, bindings)}"
        index += f"| [{title}]({file}) | {len(bindings)} |\n"
    return found | {"README.md": index}


def _tables(catalogue: Catalogue, bindings: dict[str, Binding]) -> str:
    """Names that differ in nothing else share a row."""
    topics: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, binding in bindings.items():
        entry = catalogue.entry(name, binding)
        topic = entry.topic or "Other names"
        topics[topic][entry.usage.replace(name, "", 1), entry.text].append(entry.usage)
    return "".join(
        f"\n## {topic}\n\n| Name | Meaning |\n| --- | --- |\n"
        + "".join(sorted(_row(usages, text) for (_, text), usages in rows.items()))
        for topic, rows in sorted(topics.items(), key=lambda topic: topic[0].strip("`").lower())
    )


def _row(usages: list[str], text: str) -> str:
    cells = "<br>".join(f"`{usage}`" for usage in sorted(usages)), " ".join(text.split())
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, text in pages().items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
