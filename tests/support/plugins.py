"""Plugins installed as any distribution is, in a folder of the test's own."""

import importlib
import shutil
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from eshkol_port import registry

ACME = Path(__file__).parent / "acme"
_HEAD = "from eshkol_port.plugin import hookimpl\n\n@hookimpl\ndef register(registry):\n"


class Site:
    def __init__(self, folder):
        self.folder, self.packages = folder, []

    def add(self, name, registration, parts="", *, head=_HEAD, point=None):
        """`registration` is the body of `register`, and `parts` is the module `NAME.parts`."""
        (package := self.folder / name).mkdir()
        body = textwrap.indent(textwrap.dedent(registration), "    " if head else "")
        (package / "__init__.py").write_text(head + body)
        (package / "parts.py").write_text(textwrap.dedent(parts))
        self._describe(name, point or name)

    def copy(self, package, point=None):
        shutil.copytree(package, self.folder / package.name)
        self._describe(package.name, point or package.name)

    def _describe(self, name, point):
        (info := self.folder / f"{name}_dist-1.2.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-dist\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[eshkol_port]\n{point} = {name}\n")
        self.packages.append(name)
        importlib.invalidate_caches()
        registry._discover.cache_clear()


@contextmanager
def site_in(folder):
    folder.mkdir()
    sys.path.insert(0, str(folder))
    site = Site(folder)
    try:
        yield site
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] in site.packages]:
            del sys.modules[name]
        registry._discover.cache_clear()
