"""A qLLM's configuration: reading it, and the tensors that it calls for."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, counted, did_you_mean, listing

METADATA_KEY = "qllm"
_MOST_LAYERS = 4096

Shapes = dict[str, tuple[int, ...]]


def _option(wanted: str, holds: Callable[[Any], bool], default: Any = MISSING) -> Any:
    return field(default=default, metadata={"wanted": wanted, "holds": holds})


def _size(least: int = 1, default: Any = MISSING) -> Any:
    wanted = f"a whole number from {least} up"
    return _option(wanted, lambda n: type(n) is int and least <= n < 2**31, default)


def _flag(default: bool) -> Any:
    return _option("true or false", lambda value: isinstance(value, bool), default)


def _choice(*choices: str) -> Any:
    return _option(f"one of {listing(choices)}", lambda value: value in choices, choices[0])


def _real(wanted: str, holds: Callable[[float], bool], default: float) -> Any:
    return _option(wanted, lambda x: type(x) in (int, float) and holds(x), default)


@dataclass(frozen=True)
class Block:
    hidden_dim: int = _size()
    num_heads: int = _size()
    type: str = _choice("standard", "geometric", "sparse")
    scoring: str = _choice("dot_product", "additive", "geodesic")
    unprojected: bool = _flag(False)
    curvature: float = _real("a number", lambda k: abs(k) < math.inf, -1.0)
    additive_weights: bool = _flag(False)
    window: int = _size(0, 0)
    causal: bool = _flag(True)
    ff_type: str = _choice("standard", "gated", "kan")
    activation: str = _choice("gelu", "gelu_tanh", "relu", "swish")
    ff_bias: bool = _flag(True)
    kan_grid: int = _size(0, 5)
    pre_norm: bool = _flag(True)
    dropout_rate: float = _real("from 0 to just below 1", lambda rate: 0 <= rate < 1, 0.0)

    @property
    def is_curved(self) -> bool:
        return self.type == "geometric" or self.scoring == "geodesic"

    def objections(self, dim: int) -> Iterator[str]:
        if dim % self.num_heads:
            yield f"num_heads is {self.num_heads}, which does not divide dim, {dim}"
        if self.is_curved and self.curvature >= 0:
            yield f"curvature must be negative, as the ball's is, got {self.curvature}"
        if self.type == "sparse" and not self.window:
            yield "a sparse block needs a window"
        if self.ff_type == "kan" and not self.kan_grid:
            yield "a kan feed-forward needs a kan_grid"

    def shapes(self, dim: int) -> Shapes:
        found: Shapes = {
            f"{norm}_norm_{part}": (dim,) for norm in ("attn", "ff") for part in ("gamma", "beta")
        }
        for name in ("query", "key", "value", "output"):
            found[f"attention.{name}_weights"] = dim, dim
        if self.scoring == "additive" and self.additive_weights:
            found["attention.score_weights"] = (dim,)
        layers = {"up": (dim, self.hidden_dim), "down": (self.hidden_dim, dim)}
        layers |= {"gate": layers["up"]} if self.ff_type == "gated" else {}
        for name, (inputs, outputs) in layers.items():
            found[f"feedforward.{name}_weights"] = inputs, outputs
            if self.ff_type == "kan":
                found[f"feedforward.{name}_splines"] = inputs, self.kan_grid + 3, outputs
            elif self.ff_bias:
                found[f"feedforward.{name}_bias"] = (outputs,)
        return found


@dataclass(frozen=True)
class Config:
    dim: int = _size()
    num_layers: int = _size()
    vocab_size: int = _size()
    max_seq_len: int = _size()
    positional_encoding: str = _choice("none", "sinusoidal", "learned")
    final_norm: bool = _flag(True)
    tied_output: bool = _flag(False)
    exact: bool = _flag(False)
    alphabet: str | None = _option("a string", lambda text: isinstance(text, str | None), None)
    blocks: tuple[Block, ...] = ()

    def shapes(self) -> Shapes:
        """Return the shape of each tensor that the model has, by name."""
        found: Shapes = {"embedding_weights": (self.vocab_size, self.dim)}
        if self.positional_encoding == "learned":
            found["position_weights"] = self.max_seq_len, self.dim
        for number, block in enumerate(self.blocks):
            found |= {f"blocks.{number}.{name}": s for name, s in block.shapes(self.dim).items()}
        if self.final_norm:
            found |= dict.fromkeys(["final_norm_gamma", "final_norm_beta"], (self.dim,))
        if not self.tied_output:
            found["output_weights"] = self.dim, self.vocab_size
        return found

    def to_json(self) -> str:
        document = asdict(self)
        if len(set(self.blocks)) == 1:
            document |= document.pop("blocks")[0]
        return json.dumps(document)


def read_config(document: Any, origin: str) -> Config:
    """Return the configuration in a dict, or in JSON text. `origin` is what messages call it."""

    def refuse(objection: str, hint: str | None = None) -> EshkolError:
        return EshkolError("config", f"in the configuration of {origin}, {objection}", hint=hint)

    def read(kind: type, given: Any, where: str = "") -> dict[str, Any]:
        options = {each.name: each for each in fields(kind) if each.metadata}
        given = {name: x.item() if isinstance(x, np.generic) else x for name, x in given.items()}
        for name, option in options.items():
            if name not in given and option.default is MISSING:
                raise refuse(f"{where}{name} is missing")
            if name in given and not option.metadata["holds"](given[name]):
                shown = json.dumps(given[name], default=str)[:40]
                raise refuse(f"{where}{name} must be {option.metadata['wanted']}, got {shown}")
        return {name: given[name] for name in options if name in given}

    def require_known(given: Any, kinds: list[type], where: str = "") -> None:
        if not isinstance(given, Mapping):
            raise refuse(f"{where or 'there '}should be a table of options")
        known = [each.name for kind in kinds for each in fields(kind)]
        if unknown := [name for name in given if name not in known]:
            hint = did_you_mean(str(unknown[0]), known) or f"the options: {listing(known, 30)}"
            raise refuse(f"{where}{unknown[0]} is no option", hint)

    try:
        document = json.loads(document) if isinstance(document, str) else document
    except (ValueError, RecursionError):
        raise refuse("the text is not JSON", "for the weights alone, pass --from weights") from None
    require_known(document, [Config, Block])
    model = read(Config, document)
    if (count := model["num_layers"]) > _MOST_LAYERS:
        raise refuse(f"num_layers is {count:,}, and the limit is {_MOST_LAYERS:,}")
    if (alphabet := model.get("alphabet")) and len(alphabet) != model["vocab_size"]:
        raise refuse(f"the alphabet has {counted(len(alphabet), 'character')}, unlike vocab_size")
    each_block = document.get("blocks", [{}] * count)
    if not isinstance(each_block, list | tuple) or len(each_block) != count:
        raise refuse(f"blocks must list {counted(count, 'block')}, as num_layers says")
    blocks = []
    for number, own in enumerate(each_block):
        where = f"in block {number}, " if own else ""
        require_known(own, [Block], f"in block {number}, ")
        blocks.append(Block(**read(Block, {**document, **own}, where)))
        if objection := next(blocks[-1].objections(model["dim"]), None):
            raise refuse(where + objection)
    return Config(**model, blocks=tuple(blocks))
