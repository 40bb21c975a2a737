"""What an old checkpoint holds, whichever trainer wrote it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Old:
    layout: str
    weights: dict[str, Any]
    optimizers: dict[str, Any] = field(default_factory=dict)
    """`state_dict()`s by role: "" for the only one, else a name or a number."""
    schedulers: dict[str, Any] = field(default_factory=dict)
    """By their optimizers' roles."""
    groupings: tuple[str, ...] = ()
    """How that trainer is known to order parameters: names in `grouping.RULES`."""
    step: int | None = None
    epoch: int | None = None
    """The epoch to go on in, from 0."""
    batch: int | None = None
    """Batches done in that epoch. None: whatever the step implies."""
    ordered: bool = True
    """Whether the weights are in the model's own order, which safetensors does not keep."""
    dropped: list[str] = field(default_factory=list)
    """Keys of weights that were left out because a model computes them."""
    left: list[str] = field(default_factory=list)
    """What does not carry over."""
    notes: list[str] = field(default_factory=list)


def whole_number(value: Any) -> int | None:
    """A count, however it was stored."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if type(value) in (int, float) and 0 <= value < 2**40:
        return int(value)
    return None


def is_optimizer(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("state"), dict)
        and isinstance(value.get("param_groups"), list)
        and all(
            isinstance(group, dict)
            and isinstance(group.get("params"), list)
            and all(type(index) in (int, str) for index in group["params"])
            for group in value["param_groups"]
        )
    )


def updates(optimizer: Any) -> int | None:
    """How many steps an optimizer has taken, if it counts them."""
    if not is_optimizer(optimizer):
        return None
    holders = [*optimizer["state"].values(), *optimizer["param_groups"]]
    counts = (whole_number(each.get("step")) for each in holders if isinstance(each, dict))
    return max((count for count in counts if count is not None), default=None)
