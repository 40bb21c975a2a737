"""How a head that was trained elsewhere reads its tokens, and what its outputs mean."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from surefoot.recipes.tasks import Classification, Regression, Task
from surefoot.recipes.warm import Source

log = logging.getLogger("surefoot")

_NO_NOTES = (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError)


@dataclass(frozen=True)
class Head:
    """The defaults are SaProt's and transformers': the first token, and the labels' own units."""

    pooling: str = "first"
    classes: list[str] | None = None
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def of(cls, source: Source) -> "Head":
        notes = _notes(source)
        return cls(**{key: notes[key] for key in cls.__dataclass_fields__ if key in notes})

    def keeping(self, task: Task) -> Task:
        """`task` with this head's order of classes, or its units."""
        if isinstance(task, Regression):
            return Regression(self.mean, self.deviation)
        if self.classes is None:
            return task
        if set(task.classes.names) == set(self.classes):
            return Classification(self.classes)
        log.warning(
            f"The loaded head tells {', '.join(self.classes)} apart. Its outputs now stand for "
            f"{', '.join(task.classes.names)}, in that order."
        )
        return task


def fits(source: Source, task: Task) -> bool:
    """Whether the source has a head with the task's number of outputs."""
    heads = (w for key, w in source.weights.items() if key.endswith("classifier.out_proj.weight"))
    return any(len(weight) == task.outputs for weight in heads)


def _notes(source: Source) -> dict[str, Any]:
    if extra := source.extra("protein"):
        return {"pooling": extra["settings"]["pooling"], **extra["task"]}
    path = Path(source.path)
    with suppress(*_NO_NOTES), safe_open(path, "pt") as file:
        return dict(json.loads(file.metadata()["surefoot"]))
    with suppress(*_NO_NOTES):
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        labels = config.get("id2label") or {}
        names = [str(labels[str(index)]) for index in range(len(labels))]
        named = len(names) > 1 and names[0] != "LABEL_0"
        return {"pooling": config.get("pooling", "first"), "classes": names if named else None}
    return {}
