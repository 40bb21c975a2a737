"""How a head that was trained elsewhere reads its tokens, and what its outputs mean."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.recipes import adapters, tasks
from surefoot.recipes.warm import Source

log = logging.getLogger("surefoot")

_NO_NOTES = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Head:
    """`task` has the order of classes and the units that the head was trained with."""

    pooling: str
    task: tasks.Task

    @classmethod
    def of(cls, source: Source, task: tasks.Task, frozen: Callable[[], bool]) -> "Head":
        """For a head with as many outputs as `task`. `frozen` says if only it was trained.

        One that brings no notes is SaProt's or transformers'. It predicts in the labels' own
        units, and reads the first token, or over a frozen backbone the mean of the residues.
        """
        notes = _notes(source)
        pooling = notes.pop("pooling", None) or ("residues" if frozen() else "first")
        theirs = tasks.continued(task, notes or None)
        if theirs is task:
            theirs = _in_own_units(task)
            if isinstance(task, tasks.Classification) and notes.get("classes"):
                log.warning(
                    f"The loaded head tells {', '.join(notes['classes'])} apart. Its outputs now "
                    f"stand for {', '.join(task.classes.names)}, in that order."
                )
        return cls(pooling, theirs)


def _in_own_units(task: Any) -> Any:
    if isinstance(task, tasks.Several):
        return tasks.Several({name: _in_own_units(each) for name, each in task.columns.items()})
    if isinstance(task, tasks.PerToken):
        return tasks.PerToken(_in_own_units(task.each))
    return tasks.Regression(0.0, 1.0) if isinstance(task, tasks.Regression) else task


def fits(source: Source, task: tasks.Task) -> bool:
    """Whether the source has a head with the task's number of outputs."""
    last = "classifier.weight" if isinstance(task, tasks.PerToken) else "classifier.out_proj.weight"
    return any(len(w) == task.outputs for key, w in source.weights.items() if key.endswith(last))


def left_as_pretrained(weights: dict[str, Tensor], backbone: nn.Module) -> bool:
    """Whether a checkpoint holds this backbone unchanged, so that training had it frozen."""
    own = {f"esm.{key}": weight for key, weight in backbone.named_parameters()}
    shared = own.keys() & weights.keys()
    return (
        bool(shared)
        and not adapters.has_adapters(weights)
        and all(torch.equal(own[key], weights[key].to(own[key].dtype)) for key in shared)
    )


def _notes(source: Source) -> dict[str, Any]:
    """The pooling and the task's description, as far as the source states them."""
    if extra := source.extra("protein"):
        return {"pooling": extra["settings"]["pooling"], **extra["task"]}
    if source.notes:
        known = ("pooling", "classes", "mean", "deviation", "columns", "each")
        return {key: source.notes[key] for key in known if key in source.notes}
    path = Path(source.path)
    with suppress(*_NO_NOTES):
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        labels = config.get("id2label") or {}
        names = [str(labels[str(index)]) for index in range(len(labels))]
        named = len(names) > 1 and names[0] != "LABEL_0"
        return {"pooling": config.get("pooling", "first")} | ({"classes": names} if named else {})
    return {}
