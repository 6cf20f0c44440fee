"""The module `eshkol/hub`."""

from __future__ import annotations

from typing import Any

from eshkol_hub import card, pretrained, pushing
from eshkol_lang import places
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.evaluator.scope import Restricted
from eshkol_port.plugin import BuiltinModule
from eshkol_port.procedures.crossing import plain, print_note
from eshkol_port.procedures.models import as_procedure, loaded_model

_library = Library()


@_library.define("load-pretrained")
def _load_pretrained(name: str, *, dtype: Any = None, device: Any = None) -> Procedure:
    """The model `owner/name[@revision][/file]` on the hub, as a procedure of its inputs.

    With the `dtype` `bf16` or `f16`, its weights and products have it. `device` holds the weights.
    """
    places.before_effect("load-pretrained")
    model = pretrained.load_pretrained(name, dtype=plain(dtype), device=plain(device))
    for text in model.notes:
        print_note(text)
    return as_procedure(model)


@_library.define("generate-model-card")
def _generate_model_card(model: Any, *, repo: Any = None) -> str:
    """A README in Markdown for a loaded model, which is to be `repo` on the hub."""
    places.before_effect("generate-model-card")
    return card.generate_model_card(loaded_model("generate-model-card", model), repo=plain(repo))


@_library.define("push-to-hub")
def _push_to_hub(model: Any, *, repo: Any = None, private: Any = False, readme: Any = None) -> str:
    """The address of the commit that uploads a loaded model to `repo`, with the text `readme`.

    With `private`, a repository that is public is refused.
    """
    places.before_effect("push-to-hub")
    pushed = pushing.push(loaded_model("push-to-hub", model), plain(repo), private, plain(readme))
    for text in pushed.notes:
        print_note(text)
    return pushed.url


# Leave to use files is no leave to reach the network, or to open a stranger's `.pt2`.
module = BuiltinModule(values={name: Restricted("python", each) for name, each in _library.items()})
