"""A transformers model in the form that `pipeline()` opens."""

from typing import Any

from torch import Tensor

from surefoot.recipes.lm.models import trained_model


def plain(folder: str, weights: dict[str, Tensor]) -> Any:
    """The run's model with these weights, and any LoRA merged."""
    return trained_model(folder, weights, only_to_save=True)[0]


def publish(folder: str, weights: dict[str, Tensor]) -> tuple[Any, Any]:
    model, tokenizer = trained_model(folder, weights, only_to_save=True)
    model.config.use_cache = True  # Training turned it off.
    if model.can_generate():
        model.generation_config.use_cache = True
    return model, tokenizer.pretrained
