"""The zoo: models of the Hugging Face hub, as each of PyTorch's exporters writes them.

    python benchmarks/zoo_models.py FOLDER [NAME …]

A narrow copy of a model has its architecture and its depth, but few features and random weights.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

EXPORTERS = ("torchscript", "dynamo")
Axes = Sequence[str | int]
_TOKENS = ("batch", "sequence")
_VOCABULARY = 99
_TEXT = {"input_ids": _TOKENS, "attention_mask": _TOKENS}
_IMAGES = {"pixel_values": ("batch", 3, 224, 224)}
_NARROW = {"hidden_size": 32, "num_attention_heads": 4, "vocab_size": _VOCABULARY}


@dataclass(frozen=True)
class Entry:
    """`inputs` have a name for each free axis. `depth` names the settings that count layers."""

    repository: str
    kind: str
    inputs: Mapping[str, Axes]
    narrow: Mapping[str, Any]
    depth: Sequence[str] = ("num_hidden_layers",)
    output: str = "logits"
    has_cache: bool = False
    attention: str | None = "sdpa"


ZOO = {
    "minilm": Entry(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        {**_TEXT, "token_type_ids": _TOKENS},
        {**_NARROW, "intermediate_size": 48},
        output="last_hidden_state",
    ),
    "resnet-50": Entry(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        _IMAGES,
        {"embedding_size": 8, "hidden_sizes": [16, 32, 48, 64]},
        depth=("depths",),
        attention=None,
    ),
    "distilgpt2": Entry("distilbert/distilgpt2", "AutoModelForCausalLM", _TEXT, _NARROW),
    "distilgpt2-cache": Entry(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        {"input_ids": _TOKENS, "attention_mask": ("batch", "past + sequence")},
        _NARROW,
        has_cache=True,
    ),
    "dinov2-small": Entry(
        "facebook/dinov2-small", "AutoModel", _IMAGES, _NARROW, output="last_hidden_state"
    ),
    "whisper-tiny": Entry(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        {"input_features": ("batch", 80, 3000), **{f"decoder_{k}": _TOKENS for k in _TEXT}},
        {"d_model": 24, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
        depth=("encoder_layers", "decoder_layers"),
    ),
    "t5-small": Entry(
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        {**_TEXT, "decoder_input_ids": ("batch", "target")},
        {"d_model": 32, "d_kv": 4, "d_ff": 48, "vocab_size": _VOCABULARY},
        depth=("num_layers", "num_decoder_layers"),
        attention="eager",  # The dynamo exporter fails on its other kind.
    ),
    "smollm2-135m": Entry(
        "HuggingFaceTB/SmolLM2-135M",
        "AutoModelForCausalLM",
        _TEXT,
        {"hidden_size": 72, "head_dim": 8, "intermediate_size": 48, "vocab_size": _VOCABULARY},
    ),
    "lstm-tagger": Entry("", "", {"input_ids": _TOKENS}, {}, depth=()),
}


def _tagger(layers: int) -> Any:
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = torch.nn.Embedding(_VOCABULARY, 32)
            self.lstm = torch.nn.LSTM(32, 48, layers, bidirectional=True, batch_first=True)
            self.classifier = torch.nn.Linear(96, 9)

        def forward(self, input_ids: Any) -> Any:
            return self.classifier(self.lstm(self.embedding(input_ids))[0])

    return Tagger()


def source_of(name: str, *, narrow: bool = False, deeper: int = 1) -> Any:
    """Return the PyTorch module. A narrow one or the tagger may have `deeper` times the layers."""
    import torch
    import transformers

    torch.manual_seed(0)
    if not (entry := ZOO[name]).repository:
        return _tagger(2 * deeper).eval()
    kind = getattr(transformers, entry.kind)
    chosen = {"attn_implementation": entry.attention, "dtype": torch.float32}
    if not narrow:
        return kind.from_pretrained(entry.repository, **chosen).eval()
    config = transformers.AutoConfig.from_pretrained(entry.repository)
    config.update(entry.narrow)
    for setting in entry.depth:
        setattr(config, setting, (np.array(getattr(config, setting)) * deeper).tolist())
    module = kind.from_config(config, **chosen)
    with torch.no_grad():  # An exporter stores equal tensors once, and fresh norms are equal.
        for key, tensor in module.state_dict().items():
            if tensor.is_floating_point() and "embed_positions" not in key:
                tensor += 0.05 * torch.rand_like(tensor) - 0.025
    return module.eval()


def input_axes(name: str, module: Any) -> dict[str, Axes]:
    entry = ZOO[name]
    if not entry.has_cache:
        return dict(entry.inputs)
    heads = module.config.num_attention_heads
    axes = ("batch", heads, "past", module.config.hidden_size // heads)
    return {**entry.inputs, **dict.fromkeys(_cache_names("past_key_values", module), axes)}


def _cache_names(stem: str, module: Any) -> list[str]:
    layers = range(module.config.num_hidden_layers)
    return [f"{stem}.{layer}.{part}" for layer in layers for part in ("key", "value")]


def sample(inputs: Mapping[str, Axes], batch: int = 2, length: int = 8) -> dict[str, np.ndarray]:
    """Return seeded inputs. Each example of a mask but the first ends in padding."""
    random = np.random.default_rng([batch, length])
    free = {"batch": batch, "sequence": length, "target": length + 1, "past": length + 3}
    free["past + sequence"] = free["past"] + length
    found = {}
    for name, axes in inputs.items():
        shape = [free[axis] if isinstance(axis, str) else axis for axis in axes]
        if name.endswith("mask"):
            ends = np.maximum(shape[1] - np.arange(batch), 1)
            found[name] = (np.arange(shape[1]) < ends[:, None]).astype("int64")
        elif name.endswith("ids"):
            found[name] = random.integers(0, 2 if "type" in name else _VOCABULARY, shape)
        else:
            found[name] = random.normal(size=shape).astype("float32")
    return found


def _forward(entry: Entry, module: Any) -> Callable[..., Any]:
    from transformers import DynamicCache

    def forward(*tensors: Any) -> Any:
        given = dict(zip(entry.inputs, tensors, strict=False))
        if not entry.repository:
            return module(**given)
        if not entry.has_cache:
            options = {"use_cache": False} if hasattr(module.config, "use_cache") else {}
            return module(**given, **options)[entry.output]
        cache: Any = DynamicCache()
        past = tensors[len(given) :]
        for layer in range(len(past) // 2):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        logits = module(**given, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    return forward


def export(name: str, module: Any, exporter: str, path: Path, opset: int | None = None) -> Path:
    import torch

    entry, inputs = ZOO[name], input_axes(name, module)
    forward = _forward(entry, module)

    class Flat(torch.nn.Module):
        """It takes and gives plain tensors, and has the module's parts under their own names."""

        def __init__(self) -> None:
            super().__init__()
            self._modules.update(module._modules)

        def forward(self, *tensors: Any) -> Any:
            return forward(*tensors)

    free = {
        key: {position: axis for position, axis in enumerate(axes) if isinstance(axis, str)}
        for key, axes in inputs.items()
    }
    is_dynamo = exporter == "dynamo"
    options = {"dynamic_shapes": (tuple(free.values()),)} if is_dynamo else {"dynamic_axes": free}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Flat().eval(),
            tuple(map(torch.tensor, sample(inputs).values())),
            path,
            dynamo=is_dynamo,
            input_names=list(inputs),
            output_names=[
                entry.output,
                *(_cache_names("present", module) if entry.has_cache else ()),
            ],
            opset_version=opset,
            verbose=False,
            **options,
        )
    return path


def export_deeper(name: str, exporter: str, deeper: int, path: Path) -> Path:
    return export(name, source_of(name, narrow=True, deeper=deeper), exporter, path)


def build(folder: Path, name: str, exporter: str) -> Path:
    """Return the model's file in `folder`, having made it if it was not there."""
    path = folder / exporter / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if path.exists() else export(name, source_of(name), exporter, path)


if __name__ == "__main__":
    for each in sys.argv[2:] or ZOO:
        for way in EXPORTERS:
            print(build(Path(sys.argv[1]), each, way))
