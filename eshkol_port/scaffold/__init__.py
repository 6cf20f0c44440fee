"""The package that `plugins new` writes."""

from __future__ import annotations

import keyword
import os
import re
from importlib import metadata, resources, util
from pathlib import Path
from string import Template

from eshkol_lang.errors import EshkolError
from eshkol_port import registry
from eshkol_port.files import output

_FILES = {
    "pyproject.toml": "pyproject",
    "README.md": "readme",
    "src/$package/__init__.py": "register",
    "src/$package/ops.py": "ops",
    "src/$package/optimizers.py": "optimizers",
    "tests/test_$package.py": "tests",
}
_LONGEST = 64


def write_plugin(name: str, folder: Path) -> None:
    """Write the plugin `name` into `folder`, which must be new or empty."""
    package = name.replace("-", "_")
    if objection := _objection(name, package):
        raise EshkolError("usage", f"{name!r} {objection}", hint="choose a name like my-plugin")
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        hint = "choose another name, or another folder with -o"
        raise EshkolError("output", f"{folder} already exists", hint=hint)
    words = {"name": name, "package": package, "version": metadata.version(registry.OURS)}
    templates = resources.files(__name__) / "templates"
    with output.new_folder(folder, force=False, replaceable=lambda _: False, kind="empty") as draft:
        for place, template in _FILES.items():
            path = draft / Template(place).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (templates / f"{template}.txt").read_text("utf-8")
            path.write_text(Template(text).substitute(words), "utf-8", newline="\n")


def _objection(name: str, package: str) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > _LONGEST:
        return f"is not up to {_LONGEST} small letters and digits, from a letter, with - between"
    if keyword.iskeyword(package) or name in ("eshkol", "tests"):
        return "is reserved"
    if name in registry.installed().names:
        return "is the name of an installed plugin"
    # A mere folder of that name has no origin.
    is_module = getattr(util.find_spec(package), "origin", None) is not None
    if is_module or any(metadata.distributions(name=name)):
        return "is the name of a Python package that is installed"
    return None
