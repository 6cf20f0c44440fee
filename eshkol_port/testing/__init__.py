"""Assertions for your own tests. Each raises `AssertionError`, and says what is wrong.

`assert_…` judges a model. `check_…` holds what an installed plugin has registered under a name to
the contract of its hook.
"""

from eshkol_port.testing.formats import (
    check_exporter,
    check_fetcher,
    check_folder_exporter,
    check_importer,
    check_reference,
)
from eshkol_port.testing.manifolds import check_manifold
from eshkol_port.testing.models import assert_gradients, assert_matches
from eshkol_port.testing.ops import check_module, check_operator
from eshkol_port.testing.registration import check_command, check_plugin
from eshkol_port.testing.training import check_loss, check_optimizer

__all__ = [
    "assert_gradients",
    "assert_matches",
    "check_command",
    "check_exporter",
    "check_fetcher",
    "check_folder_exporter",
    "check_importer",
    "check_loss",
    "check_manifold",
    "check_module",
    "check_operator",
    "check_optimizer",
    "check_plugin",
    "check_reference",
]
