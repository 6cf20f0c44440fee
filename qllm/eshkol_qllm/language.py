"""Making a qLLM in Eshkol."""

from __future__ import annotations

from fractions import Fraction
from importlib import resources
from typing import Any

from eshkol_lang.data import Keyword, List, MutableString, Record, Symbol, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_port.model import paths
from eshkol_port.plugin import BuiltinModule
from eshkol_port.procedures.models import model_of
from eshkol_qllm.config import read_config
from eshkol_qllm.fresh import initial_weights
from eshkol_qllm.porting import GENERIC
from eshkol_qllm.settings import settings_of

_library = Library()


@_library.define("make-qllm")
def _make(*options: Any) -> Record:
    """A record of a `config` and of random `weights`, from options such as `:num-heads 4`.

    They are the configuration's, with `-` for `_`, and also `:faithful` and `:seed`.
    """
    keys = options[::2]
    if len(options) % 2 or not all(isinstance(key, Keyword) for key in keys):
        raise EshkolError("arity", "make-qllm takes only options, as in (make-qllm :dim 64 …)")
    given = _plain(Record({key.name: x for key, x in zip(keys, options[1::2], strict=True)}))
    faithful, seed = given.pop("faithful", False), given.pop("seed", 0)
    config = read_config({"exact": faithful is False} | given, "make-qllm")
    settings = settings_of(config)
    settings["blocks"] = make_list(map(Record, settings["blocks"]))
    weights = paths.as_record(initial_weights(config, seed))
    return Record({"config": Record(settings), "weights": weights})


def _plain(value: Any) -> Any:
    if isinstance(value, Record):
        return {name.replace("-", "_"): _plain(x) for name, x in value.fields.items()}
    if isinstance(value, List):
        return [*map(_plain, value)]
    if isinstance(value, Symbol):
        return value.name.replace("-", "_")
    if isinstance(value, Fraction):
        return float(value)
    return str(value) if isinstance(value, MutableString) else value


def _context_of(model: Any) -> Any:
    if isinstance(model, Record):
        return model.fields["config"].fields["max-seq-len"]
    loaded = model_of(model)
    return loaded is not None and loaded._provenance.largest_sizes.get("seq", False)


model = BuiltinModule(values=_library, file=GENERIC)
module = BuiltinModule(
    values={"%context-of": Primitive("qllm-sample", _context_of)},
    file=resources.files("eshkol_qllm") / "bridge.esk",
    includes=["qllm/model"],
)
