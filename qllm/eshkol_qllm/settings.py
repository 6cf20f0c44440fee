"""A configuration as `qllm.esk` reads it, and what that file has to assume for it."""

from __future__ import annotations

from typing import Any

from eshkol_lang.data import Symbol
from eshkol_qllm.config import Block, Config


def settings_of(config: Config) -> dict[str, Any]:
    """Return the fields of `c`. An option that is turned off is `#f`."""
    return {
        "dim": config.dim,
        "max-seq-len": config.max_seq_len,
        "positional-encoding": Symbol(config.positional_encoding),
        "final-norm": config.final_norm,
        "tied-output": config.tied_output,
        "blocks": [_of_block(block, config.dim, not config.exact) for block in config.blocks],
    }


def _of_block(block: Block, dim: int, faithful: bool) -> dict[str, Any]:
    return {
        "dim": dim,
        "faithful": faithful,
        "num-heads": block.num_heads,
        "head-dim": dim // block.num_heads,
        "scoring": Symbol(block.scoring),
        "projected": block.is_curved and not block.unprojected,
        "curvature": block.curvature,
        "additive-weights": block.additive_weights,
        "window": block.type == "sparse" and block.window,
        "causal": block.causal,
        "ff-type": Symbol(block.ff_type),
        "activation": Symbol(block.activation),
        "ff-bias": block.ff_bias,
        "kan-grid": block.kan_grid,
        "pre-norm": block.pre_norm,
        "dropout-rate": block.dropout_rate or False,
    }


def assumptions(config: Config) -> list[str]:
    """Return the parts of this model whose C is not published."""
    parts = {f"{config.positional_encoding} positions": config.positional_encoding != "none"}
    for block in config.blocks:
        of_block = {
            "the split into heads": block.num_heads > 1,
            f"the {block.type} block": block.type != "standard",
            "additive scoring": block.scoring == "additive",
            "stable_acosh": block.scoring == "geodesic",
            "the projection of each head's queries and keys": block.is_curved
            and not block.unprojected,
            f"the {block.ff_type} feed-forward": block.ff_type != "standard",
            block.activation: block.activation != "relu",
            "the place of dropout": block.dropout_rate > 0,
        }
        parts |= {name: True for name, is_used in of_block.items() if is_used}
    return [name for name, is_used in parts.items() if is_used]
