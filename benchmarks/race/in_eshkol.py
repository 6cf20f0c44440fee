"""The port, through the public interface."""

from __future__ import annotations

import numpy as np

import eshkol_port
from race.workloads import LEARNING_RATE, Arrays, Report, Workload


def _model(workload: Workload) -> eshkol_port.Model:
    eshkol_port.tune(device=workload.device)
    return eshkol_port.load(workload.port)


def forward(workload: Workload, report: Report) -> None:
    model, (inputs, _) = _model(workload), workload.batches()[0]
    while True:
        report(*model(inputs).values())


def _examples(workload: Workload) -> Arrays:
    batches = [{**inputs, "target": target} for inputs, target in workload.batches()]
    return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}


def train(workload: Workload, report: Report) -> None:
    eshkol_port.train(
        _model(workload),
        _examples(workload),
        loss=workload.loss,
        optimizer="adam",
        learning_rate=LEARNING_RATE,
        batch_size=workload.batch,
        shuffle=False,
        steps=10**9,
        progress=lambda _step, _steps, loss: report(loss),
    )
