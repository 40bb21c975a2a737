"""What passes between the Trainer and a strategy."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.data import Feed, Loading, Target
from surefoot.folder.folder import RunFolder
from surefoot.folder.records import RunInfo

Ending = Literal["finished", "stopped", "failed"]
"""After "failed", other processes may be gone, and no collective may be made."""


class Schedule(Protocol):
    def step(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """What a strategy is asked to run, so that it can refuse what it cannot."""

    model: nn.Module
    device: torch.device
    moves_model: bool
    """False if the user has put the model where it is to stay."""
    precision: str
    batch_size: int | None
    micro_batch_size: int | None
    phases: int
    batch_loss: bool
    elastic_bits: bool
    spike: bool
    deterministic: bool
    clip_norm: float | None = None
    clip_norm_type: float = 2.0
    seed: int = 0
    loaded: Collection[str] = ()
    """The tensors that `init_from` fills, once the model is materialised."""


@dataclass(frozen=True, eq=False)
class Trainable:
    """What one phase trains, and how. In its steps, only these parameters require gradients."""

    name: str
    parameters: list[nn.Parameter]
    optimizer: Optimizer
    schedule: Schedule | None

    def gradients(self) -> list[Tensor]:
        return [grad for parameter in self.parameters if (grad := parameter.grad) is not None]

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def advance(self) -> None:
        """Drop the gradients, and move the schedule on."""
        self.drop_gradients()
        if self.schedule is not None:
            self.schedule.step()


@dataclass(frozen=True)
class Fit:
    """What one call of `fit` asks for."""

    folder: RunFolder
    trainables: Sequence[Trainable]
    data: Any
    loading: Loading
    seed: int
    target: Target


@dataclass(frozen=True)
class Started:
    """What the strategy has made of a `Fit`."""

    feed: Feed
    seed: int
    """Of this process's samples and random numbers."""
    target: Target
    data: dict[str, Any]
    """The description of the data that a resume compares."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Options that change the bits. "repeatable": False means that no resume keeps them."""


@dataclass(frozen=True)
class Context:
    """All that a strategy may know of the run. Only the swarm needs it."""

    step: int
    info: RunInfo
    unbounded: Collection[str]
    """Tensors that may be non-finite."""
    is_stopping: Callable[[], bool]
    """Whether a signal or the time limit has come. A long wait must poll this."""
    event: Callable[..., None]


@dataclass(frozen=True)
class Gradient:
    """What is known of the sum that a step's backward passes have left."""

    scale: float
    """Times this, the sum is the gradient of the batch's mean loss."""
    clipping: float
    """Times this as well, its norm is at most `clip_norm`."""
    means: dict[str, float]
    weight: float
    samples: int


@dataclass(frozen=True)
class Update:
    """What became of a batch."""

    steps: int = 1
    """1: the step is committed. 0: a swarm is still gathering samples. More: it has jumped."""
    values: dict[str, Any] = field(default_factory=dict)
    """To be logged, over what this process has measured."""
    stale: bool = False
    """Whether what this process has measured belongs to another step, and is not to be logged."""
