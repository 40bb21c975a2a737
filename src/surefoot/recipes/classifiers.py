"""A recipe's classifier as a transformers model, for `pipeline("text-classification")`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


def labelled(classes: Sequence[str] | None) -> dict[str, Any]:
    """The settings of a config that name a model's classes, or say that it predicts a number."""
    names = ["prediction"] if classes is None else classes
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": "regression" if classes is None else "single_label_classification",
    }


def pooled_classifier(
    body: Any,
    weights: Mapping[str, Tensor],
    pooling: str,
    width: int,
    classes: Sequence[str] | None,
) -> Any:
    """For the heads that transformers lacks. `body` is the backbone's config."""
    from surefoot.recipes.modeling_pooled import PooledClassifier, PooledConfig

    PooledConfig.register_for_auto_class()
    PooledClassifier.register_for_auto_class("AutoModelForSequenceClassification")
    described = {**body.to_diff_dict(), "use_cache": False}
    model = PooledClassifier(PooledConfig(described, width, pooling, **labelled(classes)))
    model.load_state_dict(weights)
    return model
