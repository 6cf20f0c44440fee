"""A PyTorch module or exported program, in evaluation mode."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eshkol_lang.errors import EshkolError
from eshkol_port.model.foreign import from_pytorch
from eshkol_references.calling import blaming, call, named

Arrays = Mapping[str, np.ndarray]

_USER_INPUT = torch.export.graph_signature.InputKind.USER_INPUT


class PyTorch:
    """The module is left as it was found."""

    is_informal = True

    def __init__(self, thing: Any) -> None:
        title = thing.name if isinstance(thing, Path) else type(thing).__name__
        self.name = f"PyTorch {torch.__version__} on {title}"
        with blaming(self.name):
            thing = load_program(thing) if isinstance(thing, Path) else thing
            self._program = thing if isinstance(thing, torch.export.ExportedProgram) else None
            self._module = thing.module() if self._program else thing
            self._parameters = dict(self._module.named_parameters())
        self._device = next((x.device for x in self._parameters.values()), "cpu")

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._evaluating(), torch.no_grad():
            return {name: _array(y) for name, y in self._run(self._tensors(inputs)).items()}

    def weights(self) -> Arrays:
        tensors = self._parameters | dict(self._module.named_buffers())
        return {name: _array(x) for name, x in tensors.items()}

    def gradients(self, inputs: Arrays, cotangents: Arrays) -> Arrays:
        given = self._tensors(inputs)
        frozen = [x for x in self._parameters.values() if not x.requires_grad]
        varied = {n: x for n, x in (self._parameters | given).items() if x.is_floating_point()}
        try:
            for x in varied.values():
                x.requires_grad_(True)
            with self._evaluating(), torch.enable_grad(), _Intercepting(_with_padding_rows):
                outputs, factors = self._run(given), self._tensors(cotangents)
                total = sum((outputs[name] * factors[name]).sum() for name in factors)
                slopes = torch.autograd.grad(total, list(varied.values()), materialize_grads=True)
        finally:
            for x in frozen:
                x.requires_grad_(False)
        return dict(zip(varied, map(_array, slopes), strict=True))

    def intermediates(self, inputs: Arrays) -> Arrays:
        found: dict[str, np.ndarray] = {}
        inside: list[str] = []

        def note(operator: Any, arguments: Any, options: Any) -> Any:
            result = operator(*arguments, **options)
            for x in named(result).values():
                place = f" in {inside[-1]}" if inside and inside[-1] else ""
                with suppress(EshkolError):  # It has a type that NumPy lacks.
                    found[f"{operator}{place} (operation {len(found) + 1})"] = _array(x)
            return result

        hooks = []
        for name, part in self._module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.append(
                    part.register_forward_pre_hook(lambda *_, name=name: inside.append(name))
                )
                hooks.append(part.register_forward_hook(lambda *_: inside.__delitem__(-1)))
        try:
            given = self._tensors(inputs)
            with self._evaluating(), torch.no_grad(), _Intercepting(note):
                self._run(given)
        finally:
            for hook in hooks:
                hook.remove()
        return found

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        module = self._module
        if not self._program:
            return named(call(module, module.forward, inputs))
        given = [x.arg for x in self._program.graph_signature.input_specs if x.kind == _USER_INPUT]
        if inputs.keys() == {x.name for x in given if not hasattr(x, "value")}:
            leaves = [x.value if hasattr(x, "value") else inputs[x.name] for x in given]
            arguments, keywords = self._program.call_spec.in_spec.unflatten(leaves)
            return named(module(*arguments, **keywords))
        try:  # A program takes its inputs only in the way that it was exported with.
            return named(module(*inputs.values()))
        except (ValueError, TypeError):
            return named(module(**inputs))

    def _tensors(self, arrays: Arrays) -> dict[str, Any]:
        return {name: as_tensor(x).to(self._device) for name, x in arrays.items()}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        exactly = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with evaluating(self._module), blaming(self.name), exactly:
            yield


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training


def load_program(path: Path) -> Any:
    """PyTorch logs a traceback of its own before it raises."""
    logger = logging.getLogger("torch.export")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return torch.export.load(path)
    finally:
        logger.disabled = was_disabled


class _Intercepting(TorchDispatchMode):
    def __init__(self, act: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._act = act

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return self._act(operator, arguments, options or {})


def _with_padding_rows(operator: Any, arguments: Any, options: Any) -> Any:
    """PyTorch gives the row at `padding_idx` no gradient: a convention, and no derivative."""
    if operator is torch.ops.aten.embedding_dense_backward.default:
        arguments = (*arguments[:3], -1, False)
    return operator(*arguments, **options)


def as_tensor(array: np.ndarray) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def _array(tensor: Any) -> np.ndarray:
    return np.array(from_pytorch("a tensor", tensor))
