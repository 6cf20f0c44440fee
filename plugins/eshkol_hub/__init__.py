"""The Hugging Face hub: `hf://` addresses, model cards, and pushing a port."""

from typing import TYPE_CHECKING

from eshkol_port._lazy import lazy_attributes
from eshkol_port.plugin import Registry, hookimpl

if TYPE_CHECKING:
    from eshkol_hub.card import generate_model_card
    from eshkol_hub.pretrained import load_pretrained
    from eshkol_hub.pushing import push_to_hub

__all__ = ["generate_model_card", "load_pretrained", "push_to_hub"]

__getattr__ = lazy_attributes(
    __name__,
    {
        "eshkol_hub.card": ["generate_model_card"],
        "eshkol_hub.pretrained": ["load_pretrained"],
        "eshkol_hub.pushing": ["push_to_hub"],
    },
)


@hookimpl
def register(registry: Registry) -> None:
    registry.fetcher("hf", "eshkol_hub.fetching:fetch")
    registry.command("generate-model-card", "eshkol_hub.commands:generate_model_card")
    registry.command("push-to-hub", "eshkol_hub.commands:push_to_hub")
    registry.module(
        "eshkol/hub",
        "eshkol_hub.procedures:module",
        prelude=["generate-model-card", "load-pretrained", "push-to-hub"],
    )
