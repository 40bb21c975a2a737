"""Averaged weights. Evaluation and export use them in place of the weights that are trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from surefoot.errors import SurefootError
from surefoot.state.modules import bare_key
from surefoot.state.state import Entry
from surefoot.strategies.values import Trainable
from surefoot.trainer.optimizers import members


class Average(Entry):
    """It saves the trained parameters' averages, under the model's own keys."""

    def __init__(self, model: nn.Module, trainables: Sequence[Trainable]) -> None:
        self._parameters = list(dict.fromkeys(p for each in trainables for p in each.parameters))
        places = {parameter: place for place, parameter in enumerate(self._parameters)}
        named = model.named_parameters(remove_duplicate=False)
        self._places = {bare_key(model, key): places[p] for key, p in named if p in places}

    def update(self) -> None:
        """Take in the weights of a step."""

    def enter(self) -> None:
        """Put the averages in the model."""
        raise NotImplementedError

    def leave(self) -> None:
        """Be ready for a step."""

    @contextmanager
    def in_model(self) -> Iterator[None]:
        # A schedule-free optimizer's way back rounds, and no evaluation or save may change a bit.
        trained = [parameter.detach().clone() for parameter in self._parameters]
        self.enter()
        try:
            yield
        finally:
            self.leave()
            _copy(self._parameters, trained)

    def _by_key(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return {key: tensors[place] for key, place in self._places.items()}


class MovingAverage(Average):
    """As torch's `AveragedModel`: it begins as the weights of the first update."""

    def __init__(self, model: nn.Module, trainables: Sequence[Trainable], decay: float) -> None:
        super().__init__(model, trainables)
        self._move = get_ema_multi_avg_fn(decay)
        self._averages: list[Tensor] = []

    def _weights(self) -> list[Tensor]:
        # In 16 bits, a thousandth of a difference would round to nothing.
        return [
            p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in self._parameters
        ]

    def update(self) -> None:
        if self._averages:
            self._move(self._averages, self._weights(), None)
        else:
            self._averages = [each.clone() for each in self._weights()]

    def enter(self) -> None:
        if self._averages:
            _copy(self._parameters, self._averages)

    def capture(self) -> dict[str, Tensor]:
        return self._by_key(self._averages) if self._averages else {}

    def restore(self, saved: dict[str, Any]) -> None:
        self._averages = [torch.empty_like(each) for each in self._weights()] if saved else []
        for key, average in self.capture().items():
            saved[key].read_into(average)

    def inherited(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        return saved if saved.keys() == self._places.keys() else None


class ScheduleFree(Average):
    """An optimizer's `eval()` puts its averages in the model, and `train()` takes them out."""

    def __init__(self, model: nn.Module, trainables: Sequence[Trainable]) -> None:
        super().__init__(model, trainables)
        self._trainables = trainables

    def enter(self) -> None:
        for optimizer in _schedule_free(self._trainables):
            optimizer.eval()

    def leave(self) -> None:
        for optimizer in _schedule_free(self._trainables):
            optimizer.train()

    def capture(self) -> dict[str, Tensor]:
        with self.in_model():
            return self._by_key([parameter.detach().clone() for parameter in self._parameters])

    def restore(self, saved: dict[str, Any]) -> None:
        """They follow from the weights and the optimizer's state."""


def average_of(
    model: nn.Module, trainables: Sequence[Trainable], ema: float | None
) -> Average | None:
    if not _schedule_free(trainables):
        return None if ema is None else MovingAverage(model, trainables, ema)
    if ema is not None:
        raise SurefootError("A schedule-free optimizer averages the weights itself. Leave out ema.")
    return ScheduleFree(model, trainables)


def _schedule_free(trainables: Sequence[Trainable]) -> list[Any]:
    every: list[Optimizer] = [one for each in trainables for one in members(each.optimizer)]
    return [each for each in every if hasattr(each, "train") and hasattr(each, "eval")]


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
