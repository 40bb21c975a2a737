"""What a loss function is given, and what it may return."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from surefoot.errors import SurefootError


@dataclass(frozen=True, slots=True)
class Info:
    """Where the run is. A function gets it by having a parameter named `info`."""

    step: int
    """Finished steps."""
    epoch: int
    progress: float
    """The share of the run's steps that is finished."""
    epoch_progress: float
    """The same for this epoch; 0 where its length is unknown."""
    phase: str
    training: bool


@dataclass(slots=True)
class Loss:
    """The mean loss of a micro-batch, and how much that mean counts in the batch's.

    `weight` defaults to the number of samples. `stats` are means that are averaged by the same
    weight, or `(mean, weight)` pairs. `outputs` are the arguments of each metric's `update`.
    """

    value: Tensor
    weight: Any = None
    stats: Mapping[str, Any] | None = None
    outputs: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class BatchLoss:
    """A loss that must see the whole batch at once, however it is split.

    `forward(model, batch)` returns a tensor or a tuple of tensors, with a row for each sample.
    `loss(*tensors)` gets them joined over all micro-batches and processes.
    """

    forward: Callable[..., Any]
    loss: Callable[..., Any]


def as_loss(result: Any) -> Loss:
    """Any of the forms that a loss function may return, checked."""
    if isinstance(result, Tensor):
        result = Loss(result)
    elif isinstance(result, tuple) and len(result) == 3 and isinstance(result[1], Mapping):
        result = Loss(result[0], weight=result[2], stats=result[1])
    elif not isinstance(result, Loss):
        hint = " Return its .loss." if hasattr(result, "loss") else ""
        raise SurefootError(
            f"The loss function returned a {type(result).__qualname__}. It must return a tensor, "
            f"a surefoot.Loss, or (loss, stats, weight).{hint}"
        )
    if not isinstance(result.value, Tensor) or result.value.numel() != 1:
        what = getattr(result.value, "shape", None)
        found = type(result.value).__qualname__ if what is None else f"tensor of shape {list(what)}"
        raise SurefootError(
            f"The loss must be a scalar tensor, not a {found}. Return its mean, as in loss.mean()."
        )
    return result


def wants_info(function: Callable[..., Any]) -> bool:
    try:
        return "info" in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # a builtin with no signature
        return False


def with_info(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`function`, to be called with an `Info` first, whether it wants one or not."""
    if not callable(function):
        raise SurefootError(f"{name} must be a function, not {function!r}.")
    if wants_info(function):
        return lambda info, *arguments: function(*arguments, info=info)
    return lambda info, *arguments: function(*arguments)
