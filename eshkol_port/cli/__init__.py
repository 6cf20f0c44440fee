"""The command line. A command imports JAX only once it runs, so that `--help` is quick."""

from eshkol_port.cli.app import main

__all__ = ["main"]
