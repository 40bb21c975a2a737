"""Averaged weights. Evaluation and export use them in place of the weights that are trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from surefoot import _torch
from surefoot.errors import SurefootError
from surefoot.group import Group
from surefoot.run.guard import BufferBackup
from surefoot.state.modules import bare_key
from surefoot.state.state import Entry
from surefoot.strategies.values import Trainable
from surefoot.trainer.optimizers import members

_LONGEST_GAP = 10
_MOMENTUM = 0.1


class Statistics:
    """The running statistics that normalisation layers have under the averaged weights.

    The model's own belong to the trained weights, and no average of those fits an average of the
    weights. So these are measured, by a forward pass with the averages every few steps.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers: dict[str, Any] = {
            path: layer
            for path, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, _torch.RunningNorm) and layer.running_mean is not None
        }
        self._slots = {
            bare_key(model, f"{path}.{name}".lstrip(".")): (layer, name)
            for path, layer in self._layers.items()
            for name in ("running_mean", "running_var")
        }
        self._backup = BufferBackup(model)
        self.values: dict[str, Tensor] = {}
        """By the model's keys. Empty until the first measurement."""

    def live(self) -> dict[str, Tensor]:
        return {key: getattr(*slot) for key, slot in self._slots.items()}

    def measure(self, forward: Callable[[], object], group: Group, share: float) -> None:
        """Move by `share` towards the statistics of one forward pass, which leaves no trace."""
        momenta = {layer: layer.momentum for layer in self._layers.values()}
        self._backup.take()
        try:
            for layer in momenta:
                # None gives the mean over a layer's calls. InstanceNorm does not count its own.
                counts = "InstanceNorm" not in type(layer).__name__
                layer.momentum = None if counts else 1.0
                if layer.num_batches_tracked is not None:
                    layer.num_batches_tracked.zero_()
            forward()
            found = {key: _wide(each).clone() for key, each in self.live().items()}
        finally:
            self._backup.put_back()
            for layer, momentum in momenta.items():
                layer.momentum = momentum
        if group.size > 1:
            first = group.broadcast({key: each.cpu() for key, each in found.items()})
            found = {key: first[key].to(each.device) for key, each in found.items()}
        before = self.values or {key: _wide(each) for key, each in self.live().items()}
        share = share if self.values else 1.0
        self.values = {
            key: torch.where(found[key].isfinite(), old.lerp(found[key], share), old)
            for key, old in before.items()
        }

    def enter(self) -> None:
        if self.values:
            _copy(list(self.live().values()), list(self.values.values()))

    def restore(self, saved: dict[str, Any]) -> None:
        live = self.live() if self._slots.keys() <= saved.keys() else {}
        self.values = {key: torch.empty_like(_wide(each)) for key, each in live.items()}
        for key, value in self.values.items():
            saved[key].read_into(value)


class Average(Entry):
    """It saves the trained parameters' averages and their statistics, under the model's keys."""

    def __init__(self, model: nn.Module, trainables: Sequence[Trainable]) -> None:
        self._parameters = list(dict.fromkeys(p for each in trainables for p in each.parameters))
        places = {parameter: place for place, parameter in enumerate(self._parameters)}
        named = model.named_parameters(remove_duplicate=False)
        self._places = {bare_key(model, key): places[p] for key, p in named if p in places}
        self._statistics = Statistics(model)

    def measures(self, step: int) -> bool:
        """Whether this step measures the statistics. The slower the average, the fewer do."""
        gap = min(self._span(step) / 50, step / 10, _LONGEST_GAP)
        return step % max(1, round(gap)) == 0 and bool(self._statistics.live())

    def measure(self, step: int, forward: Callable[[], object], group: Group) -> None:
        """`forward` runs the model on training data, in training mode and with no gradients."""
        with self._weights_in_model():
            self._statistics.measure(forward, group, max(_MOMENTUM, 1 / step))

    def _span(self, step: int) -> float:
        """About how many steps the average reaches back."""
        raise NotImplementedError

    def update(self) -> None:
        """Take in the weights of a step."""

    def enter(self) -> None:
        """Put the averages and their statistics in the model."""
        self._enter_weights()
        self._statistics.enter()

    def _enter_weights(self) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        """Be ready for a step."""

    @contextmanager
    def in_model(self) -> Iterator[None]:
        trained = [each.clone() for each in self._statistics.live().values()]
        with self._weights_in_model():
            self._statistics.enter()
            try:
                yield
            finally:
                _copy(list(self._statistics.live().values()), trained)

    @contextmanager
    def _weights_in_model(self) -> Iterator[None]:
        # A schedule-free optimizer's way back rounds, and no evaluation or save may change a bit.
        trained = [parameter.detach().clone() for parameter in self._parameters]
        self._enter_weights()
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
        self._decay = decay
        self._move = get_ema_multi_avg_fn(decay)
        self._averages: list[Tensor] = []

    def _weights(self) -> list[Tensor]:
        return [_wide(parameter) for parameter in self._parameters]

    def _span(self, step: int) -> float:
        return 1 / (1 - self._decay)

    def update(self) -> None:
        if self._averages:
            self._move(self._averages, self._weights(), None)
        else:
            self._averages = [each.clone() for each in self._weights()]

    def _enter_weights(self) -> None:
        if self._averages:
            _copy(self._parameters, self._averages)

    def capture(self) -> dict[str, Tensor]:
        return self._by_key(self._averages) | self._statistics.values if self._averages else {}

    def restore(self, saved: dict[str, Any]) -> None:
        self._averages = [torch.empty_like(each) for each in self._weights()] if saved else []
        for key, average in (self._by_key(self._averages) if saved else {}).items():
            saved[key].read_into(average)
        self._statistics.restore(saved)

    def inherited(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        weights = saved.keys() - self._statistics.live().keys()
        return saved if weights == self._places.keys() else None


class ScheduleFree(Average):
    """An optimizer's `eval()` puts its averages in the model, and `train()` takes them out."""

    def __init__(self, model: nn.Module, trainables: Sequence[Trainable]) -> None:
        super().__init__(model, trainables)
        self._trainables = trainables

    def _span(self, step: int) -> float:
        return step / 2

    def _enter_weights(self) -> None:
        for optimizer in _schedule_free(self._trainables):
            optimizer.eval()

    def leave(self) -> None:
        for optimizer in _schedule_free(self._trainables):
            optimizer.train()

    def capture(self) -> dict[str, Tensor]:
        with self._weights_in_model():
            averages = [parameter.detach().clone() for parameter in self._parameters]
        return self._by_key(averages) | self._statistics.values

    def restore(self, saved: dict[str, Any]) -> None:
        """The averages follow from the weights and the optimizer's state."""
        self._statistics.restore(saved)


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


def _wide(tensor: Tensor) -> Tensor:
    """In 16 bits, a thousandth of a difference would round to nothing."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
