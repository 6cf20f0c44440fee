"""A float32 model in 16 bits. The change is made in its source, so a saved copy keeps it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, Source, listing
from eshkol_lang.syntax.formatter import format_file
from eshkol_lang.syntax.forms import Form, Group, Name, is_name, starts_with
from eshkol_lang.syntax.reader import read
from eshkol_lang.tensors import dtypes
from eshkol_port.model.declarations import paths_of
from eshkol_port.model.model import Model
from eshkol_port.model.port import SOURCE_FILE, Port

_OFFERED = {name: dtypes.BY_NAME[name] for name in ("bf16", "f16", "f32")}
_WRAPPING = """(with-precision {dtype}
(let ([{p} (tree-map (lambda (w) (if (equal? (dtype w) {dtype}) (cast w f32) w)) {p})])
{body}))"""


def float_type(given: Any) -> dtypes.DType:
    with suppress(TypeError):
        dtype = dtypes.BY_NAME.get(given) if isinstance(given, str) else np.dtype(given)
        if dtype is not None and dtype in _OFFERED.values():
            return dtype
    shown = dtypes.name_of(given) if isinstance(given, np.dtype) else given
    message = f"a model cannot be loaded with the dtype {shown}"
    raise EshkolError("unsupported", message, hint=f"use {listing(_OFFERED)}; or quantize it")


def narrowed(model: Model, dtype: dtypes.DType) -> Model:
    """Statistics, constants, adapters and points on manifolds keep their 32 bits."""
    name, weights = dtypes.name_of(dtype), dict(model._weights)
    curved = {p for x in model._program.declarations if x.manifold for p in paths_of(x, weights)}
    paths = [p for p, role in model._plain_roles.items() if role == "trained" and p not in curved]
    if (stored := {weights[path].dtype for path in paths}) == {dtype}:
        return model
    if stored != {dtypes.F32} or any(x.dtype == dtype for x in weights.values()):
        held = listing(sorted({dtypes.name_of(x.dtype) for x in weights.values()}))
        message = f"only a model of f32 can be loaded as {name}, and this one holds {held}"
        raise EshkolError("unsupported", message, hint="leave out the dtype, or name another file")
    for path in paths:
        with np.errstate(over="ignore"):
            weights[path] = (wide := np.asarray(weights[path])).astype(dtype)
        if (np.isfinite(weights[path]) != np.isfinite(wide)).any():
            raise EshkolError("unsupported", f"{path} is too large for {name}", hint="use bf16")
    sources = {**model._sources, SOURCE_FILE: _wrapped(model.source, name)}
    return Model(Port(sources, weights, model._provenance), model._home, model._allow)


def _wrapped(text: str, dtype: str) -> str:
    forms = read(Source(SOURCE_FILE, text))
    inner = (item for form in forms if starts_with(form, "module") for item in form.items)
    for form in (*forms, *inner):
        match form:
            case Group(
                (Name(text="define"), Group((Name(text="forward"), Name(text=p), *_)), *body)
            ):
                start, end = _extent(body)
                wrapping = _WRAPPING.format(dtype=dtype, p=p, body=text[start:end])
                changed = text[:start] + wrapping + text[end:]
                return format_file(SOURCE_FILE, changed.encode()).decode()
    message = f"cannot load this model as {dtype}: {SOURCE_FILE} has no (define (forward p …) …)"
    raise EshkolError("unsupported", message, hint="call it inside with-precision instead")


def _extent(body: list[Form]) -> tuple[int, int]:
    """The type of the result, if one is given, stays outside."""
    first = body[2] if is_name(body[0], ":") else body[0]
    assert first.span
    assert body[-1].span
    return first.span.start, body[-1].span.end
