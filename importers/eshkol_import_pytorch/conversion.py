"""An exported program as a port, by way of a temporary ONNX file."""

from __future__ import annotations

import io
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch.export.graph_signature import InputKind, OutputKind

from eshkol_lang.errors import EshkolError, listing
from eshkol_port import registry
from eshkol_port.model.port import Original, Port
from eshkol_port.porting.free_axes import Axis
from eshkol_port.porting.names import kebab
from eshkol_port.porting.pipeline import DISTINCT_WEIGHTS
from eshkol_references.calling import named
from eshkol_references.samples import output_names

_NO_FUNCTION = re.compile(r"No ONNX function found for <\w+\(op='([\w.]+)'")


@contextmanager
def blaming_pytorch(subject: str, code: str, hint: str | None = None) -> Iterator[None]:
    """PyTorch logs much, and wraps the error that matters in pages of advice."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except EshkolError:
        raise
    except Exception as error:  # It runs the user's code, which may raise anything.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = f"{type(cause).__name__}: " + str(cause).strip().partition("\n")[0]
        if operator := _NO_FUNCTION.search(problem):
            problem = f"the operator {operator[1]} is not supported"
        raise EshkolError(code, f"{subject}: {problem}", hint=hint) from None
    finally:
        logging.disable(level)


def inputs_of(program: Any) -> dict[str, Any]:
    """Return the tensors, with their symbolic sizes, that a program was traced on."""
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    given = (
        x.arg.name for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT
    )
    return {name: values[name] for name in given if isinstance(values.get(name), torch.Tensor)}


def convert(
    program: Any,
    title: str,
    shapes: Mapping[str, tuple[int, ...]],
    free: Mapping[Axis, str],
    largest: Mapping[str, int],
) -> Port:
    """The inputs get the names and `shapes` given, but for the `free` axes."""
    with blaming_pytorch(f"PyTorch cannot convert {title}", "unsupported"):
        # Its optimizer would fold batch norms into convolutions, and merge equal weights.
        converted = torch.onnx.export(program, optimize=False, verbose=False)
    _refuse_mutations(converted.exported_program, title)
    model, graph = converted.model, converted.model.graph
    if len(graph.inputs) != len(shapes):
        raise EshkolError("unsupported", f"{title} has an input that is not a tensor")
    for value, (name, shape) in zip(graph.inputs, shapes.items(), strict=True):
        value.name = name
        value.shape = ir.Shape([free.get(Axis(name, n), size) for n, size in enumerate(shape)])
    _name_tied_weights(graph, program)
    outputs = _name_outputs(graph, output_names(_places(program), title))
    NameFixPass()(model)
    model.metadata_props[DISTINCT_WEIGHTS] = "yes"
    port = _by_way_of_a_file(converted, title)
    provenance = replace(
        port.provenance,
        original=Original("pytorch"),
        outputs={inside: outputs[name] for inside, name in port.provenance.outputs.items()},
        largest_sizes=largest,
    )
    return replace(port, provenance=provenance, notes=(*port.notes, *_lost_stops(program)))


def _lost_stops(program: Any) -> Iterator[str]:
    """ONNX has no way to say that no gradient passes."""
    names = (getattr(node.target, "__name__", "") for node in program.graph.nodes)
    if any(name.startswith(("detach.", "wrap_with_set_grad_enabled")) for name in names):
        yield (
            "gradients pass through the port where detach or no_grad stopped them;"
            " write stop-gradient there, and check with verify --gradients"
        )


def _refuse_mutations(program: Any, title: str) -> None:
    """ONNX would keep the first call's result, and lose the change."""
    outputs = program.graph_signature.output_specs
    if changed := [x.target for x in outputs if x.kind == OutputKind.BUFFER_MUTATION]:
        message = f"{title} changes {listing(changed)} when it runs, which a port cannot"
        hint = "export it in evaluation mode, or make that state an input and an output"
        raise EshkolError("unsupported", message, hint=hint)


def _places(program: Any) -> list[str]:
    results = [getattr(x, "meta", {}).get("val") for x in program.graph.output_node().args[0]]
    kinds = (x.kind for x in program.graph_signature.output_specs)
    own = [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
    return list(named(program.call_spec.out_spec.unflatten(own)))


def _name_outputs(graph: ir.Graph, names: list[str]) -> dict[str, str]:
    """Return the names by those in the graph, where none may be that of an input or a weight.

    Each output becomes a value of its own, since one tensor may be returned twice.
    """
    if len(names) != len(graph.outputs):
        raise EshkolError("unsupported", "an output that is not a tensor cannot be ported")
    taken, found = {*graph.initializers, *(x.name for x in graph.inputs)}, dict[str, str]()
    for position, wanted in enumerate(names):
        name = wanted
        while name in taken or name in found:
            name += "_out"
        found[name] = wanted
        graph.append(copy := ir.node("Identity", [graph.outputs[position]]))
        result, given = copy.outputs[0], copy.inputs[0]
        assert given
        result.name, result.type, result.shape = name, given.type, None
        graph.outputs[position] = result
    return found


def _name_tied_weights(graph: ir.Graph, program: Any) -> None:
    """A tied weight goes by its first name, as in `named_parameters`."""
    first: dict[Any, str] = {}
    for name, tensor in program.state_dict.items():
        place = tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype
        wanted, value = first.setdefault(place, name), graph.initializers.get(name)
        twin = graph.initializers.get(wanted)
        if value is not None and twin is None:
            value.name = wanted
        elif value is not None and twin is not None and value is not twin:
            value.replace_all_uses_with(twin)
            del graph.initializers[name]


def _by_way_of_a_file(converted: Any, title: str) -> Port:
    read = registry.installed().find("importer", "onnx").load()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, jax.enable_x64(True):
        path = Path(folder, f"{kebab(title) or 'model'}.onnx")
        with blaming_pytorch(f"cannot write {title} to a temporary file", "file"):
            converted.save(path)
        try:
            port = read(path)
        except EshkolError as error:
            error.message = error.message.replace(str(path), f"PyTorch's ONNX for {title}")
            raise
        # The arrays may be views of the file.
        return replace(port, weights={path: np.array(x) for path, x in port.weights.items()})
