"""The runtimes that take the ONNX file as it is."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from race.workloads import OLD_OPSET, Report, Workload

_supplied: list[type] = []
"""It finds its operators among the subclasses that are still alive."""


def in_onnx_runtime(workload: Workload, report: Report) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    provider = f"{workload.device.upper()}ExecutionProvider"
    session = onnxruntime.InferenceSession(workload.onnx, options, [provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    inputs, _ = workload.batches()[0]
    while True:
        report(*session.run(None, inputs))


def in_jaxonnxruntime(workload: Workload, report: Report) -> None:
    import jax
    import jax.numpy as jnp
    import onnx
    from jaxonnxruntime import call_onnx, config

    jax.config.update("jax_platforms", workload.device)
    jax.config.update("jax_enable_x64", True)
    config.update("jaxort_only_allow_initializers_as_static_args", False)
    _supply(GreaterOrEqual=jnp.greater_equal, IsNaN=jnp.isnan, And=jnp.logical_and)
    _supply(Greater=jnp.greater, Identity=jnp.asarray)
    inputs, _ = workload.batches()[0]
    model, params = call_onnx.call_onnx_model(onnx.load(workload.old_onnx), inputs)
    compiled: Any = jax.jit(model)
    while True:
        report(np.asarray(*compiled(params, inputs)))


def _supply(**functions: Any) -> None:
    """Give jaxonnxruntime operators that it lacks in the old opset."""
    from jaxonnxruntime.core import handler
    from onnx import defs

    for name, function in functions.items():
        version = f"version_{defs.get_schema(name, OLD_OPSET).since_version}"
        methods = {version: classmethod(lambda *_, function=function: function)}
        _supplied.append(handler.register_op(name)(type(name, (handler.Handler,), methods)))
