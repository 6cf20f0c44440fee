"""Addresses such as `hf://owner/name`, which stand wherever a file is read."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from eshkol_port import registry
from eshkol_port._arguments import as_path
from eshkol_port.protocols import Fetched

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://")


def fetch(subject: str, place: Any, *, suffixes: Collection[str]) -> Fetched:
    """Return what lies at `place`, which is a path or an address."""
    if isinstance(place, str) and (scheme := _SCHEME.match(place)):
        return registry.installed().find("fetcher", scheme[1]).load()(place, suffixes=suffixes)
    return Fetched(as_path(subject, place))
