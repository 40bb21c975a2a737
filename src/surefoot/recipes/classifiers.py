"""A recipe's classifier as a transformers model, for `pipeline("text-classification")`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from surefoot.recipes.tasks import Classification, PerToken, Several, Task


def labelled(task: Task) -> dict[str, Any]:
    """The settings of a config that name a model's outputs, and say what kind they are."""
    names, kind = ["prediction"], "regression"  # for which a pipeline gives the outputs as they are
    if isinstance(task, PerToken):
        return labelled(task.each)
    if isinstance(task, Classification):
        names, kind = task.classes.names, "single_label_classification"
    elif isinstance(task, Several):
        names = []
        for column, each in task.columns.items():
            classes = each.describe().get("classes", [])
            names += [f"{column}={name}" for name in classes[len(classes) == 2 :]] or [column]
        if all(each.outputs == 2 for each in task.columns.values()):
            kind = "multi_label_classification"
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": kind,
    }


def pooled_classifier(
    body: Any,
    weights: Mapping[str, Tensor],
    pooling: str,
    width: int,
    task: Task,
) -> Any:
    """For the heads that transformers lacks. `body` is the backbone's config."""
    from surefoot.recipes.modeling_pooled import PooledClassifier, PooledConfig

    PooledConfig.register_for_auto_class()
    PooledClassifier.register_for_auto_class("AutoModelForSequenceClassification")
    described = {**body.to_diff_dict(), "use_cache": False}
    model = PooledClassifier(PooledConfig(described, width, pooling, **labelled(task)))
    model.load_state_dict(weights)
    return model
