"""A stage's model in the form that `pipeline("text-classification")` opens."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.recipes.classifiers import labelled, pooled_classifier
from surefoot.recipes.job import trained
from surefoot.recipes.tasks import Classification
from surefoot.recipes.weak_to_strong.model import Backbone, Classifier, Probe
from surefoot.recipes.weak_to_strong.predict import restore
from surefoot.recipes.weak_to_strong.settings import Settings


def publish(folder: str, weights: dict[str, Tensor]) -> tuple[Any, Any]:
    task = Classification(trained(folder, Settings)[1]["classes"])
    backbone, model = restore(folder, weights)
    if isinstance(model.score, Probe):
        model.score = model.score.folded()
    model.float().eval()
    tokenizer = backbone.tokenizer
    if tokenizer.pad_token is None:  # GPT-2 has none, and a pipeline cannot batch without one.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    tokenizer.padding_side = "right"  # as in training: on the left, it would shift the positions
    config, width = model.transformer.config, model.state_dict()["score.weight"].shape[1]
    published = _in_own_class(model, backbone, task) or pooled_classifier(
        config, model.state_dict(), model.pooling, width, task
    )
    published.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = backbone.limit
    return published, tokenizer


@torch.no_grad()
def _in_own_class(model: Classifier, backbone: Backbone, task: Classification) -> Any:
    """The model in transformers' own classifier, if that can give the same logits.

    A causal model's reads the last token too, but has no bias. Where the backbone ends in a
    LayerNorm, as GPT-2 does, a shift of that layer's bias stands in for it.
    """
    transformers = backbone.source.transformers
    config: Any = copy.deepcopy(model.transformer.config)
    mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if model.pooling != "last" or type(config) not in mapping:
        return None
    # That class takes the last token that is not padding, and a text may end in that very token.
    if backbone.tokenizer("a").input_ids[-1:] == [backbone.tokenizer.pad_token_id]:
        return None
    config.update(labelled(task))
    theirs = mapping[type(config)](config).float().eval()
    norms = [each for each in theirs.base_model.modules() if isinstance(each, nn.LayerNorm)]
    if not (hasattr(theirs, "score") and norms and norms[-1].bias is not None):
        return None
    weight, bias = model.score.get_parameter("weight"), model.score.get_parameter("bias")
    theirs.base_model.load_state_dict(model.transformer.state_dict())
    theirs.score.weight.copy_(weight)
    norms[-1].bias.add_(torch.linalg.pinv(weight.double(), rtol=1e-5) @ bias.double())

    tokens = torch.tensor(backbone.encode(["A short text, to compare 2 models."], "")[0])[
        None
    ].long()
    ours, found = model(tokens, torch.ones_like(tokens)), theirs(tokens).logits
    return theirs if torch.allclose(ours, found, rtol=1e-5, atol=1e-5) else None
