"""A trained model in the form that `pipeline("text-classification")` opens."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.errors import need
from surefoot.recipes import tasks
from surefoot.recipes.classifiers import labelled, pooled_classifier
from surefoot.recipes.job import trained
from surefoot.recipes.pretrained import load_trained
from surefoot.recipes.protein.model import ProteinModel, blank_encoder, residue_limit
from surefoot.recipes.protein.settings import Settings


def plain(folder: str, weights: dict[str, Tensor]) -> ProteinModel:
    """The run's model with these weights, and any LoRA merged. It needs no download."""
    settings, extra = trained(folder, Settings)
    task = tasks.restore(extra["task"])
    pooling = None if isinstance(task, tasks.PerToken) else settings.pooling
    model = ProteinModel(blank_encoder(extra["encoder"]), task.outputs, pooling=pooling)
    load_trained(model.adapt(settings.lora), weights)
    return model.merge()


def notes(folder: str) -> dict[str, Any]:
    """What a bare file of the weights must say, for `init_from` to read its head rightly."""
    settings, extra = trained(folder, Settings)
    return {**extra["task"], "pooling": settings.pooling}


def publish(folder: str, weights: dict[str, Tensor]) -> tuple[Any, Any]:
    transformers = need("transformers", "protein")
    settings, extra = trained(folder, Settings)
    model, task = plain(folder, weights), tasks.restore(extra["task"])
    tasks.convert_units(model.output_layer, task, None)
    config = model.esm.config
    if model.pooling in (None, "first"):
        config.update(labelled(task))
        if model.pooling:
            published = transformers.EsmForSequenceClassification(config)
        else:
            published = transformers.EsmForTokenClassification(config)
        # Not strictly: that class also has a contact head, which it never uses.
        published.load_state_dict(model.state_dict(), strict=False)
    else:
        state, width = model.state_dict(), config.hidden_size
        published = pooled_classifier(config, state, settings.pooling, width, task)

    with tempfile.TemporaryDirectory() as scratch:
        vocabulary = Path(scratch, "vocab.txt")
        vocabulary.write_text("\n".join(extra["tokens"]), encoding="utf-8")
        longest = residue_limit(settings, extra["encoder"]) + 2
        return published, transformers.EsmTokenizer(str(vocabulary), model_max_length=longest)
