"""LoRA, through PEFT, for the recipes that fine-tune a transformers model."""

import warnings
from collections import Counter
from typing import Any

from surefoot.errors import SurefootError, need
from surefoot.recipes.settings import Lora


def adapted(model: Any, lora: Lora, *, new: bool = False) -> Any:
    """`model` frozen, with updates that start at zero. With a rank of 0, `model` as it is.

    For a `new` run every target must name a layer. One that has trained keeps the layers it has.
    """
    if not lora.rank:
        return model
    peft = need("peft", "lora")
    _refuse_tied(model, lora)
    unknown = [target for target in lora.targets if not _layers_named(model, target)]
    choices = f"linear layers are named {_linear_names(model)}"
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(lora.targets) or "all-linear",
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # it sets that itself, for GPT-2
            model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise SurefootError(
            f"lora.targets={','.join(lora.targets)} does not fit this model, whose {choices}. "
            "Choose from those."
        ) from error
    if unknown and new:  # PEFT is content if any one target fits.
        raise SurefootError(f"lora.targets: this model has no {', '.join(unknown)}. Its {choices}.")
    return model


def _refuse_tied(model: Any, lora: Lora) -> None:
    """A merge adds the update into the shared weight, so it would change the other layer too."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for target in lora.targets:
        weights = (getattr(layer, "weight", None) for layer in _layers_named(model, target))
        if any(uses[id(weight)] > 1 for weight in weights):
            raise SurefootError(
                f"lora.targets: {target} shares its weight with another layer, as a head does "
                "with the embedding, so its update cannot be merged. Leave it out."
            )


def _layers_named(model: Any, target: str) -> list[Any]:
    return [each for name, each in model.named_modules() if f".{name}".endswith(f".{target}")]


def _linear_names(model: Any) -> str:
    kinds = ("Linear", "Conv1D")
    layers = (name for name, each in model.named_modules() if type(each).__name__ in kinds)
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))


def merged(model: Any) -> Any:
    """The plain model, with any updates added into its weights."""
    return model.merge_and_unload() if hasattr(model, "peft_config") else model
