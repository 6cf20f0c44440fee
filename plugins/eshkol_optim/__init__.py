"""The optimizers."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.optimizer("adam", "eshkol_optim.euclidean:adam")
    registry.optimizer("sgd", "eshkol_optim.euclidean:sgd")
