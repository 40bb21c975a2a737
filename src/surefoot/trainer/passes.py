"""Forward and backward passes over one batch, giving the gradient of its weighted mean loss."""

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.data import Batch, MicroBatch, Purpose, reseed, to_device
from surefoot.data.nested import copied, map_leaves
from surefoot.errors import SurefootError
from surefoot.run.guard import BufferBackup
from surefoot.strategies.base import Strategy
from surefoot.trainer.loss import Info, Loss, as_loss
from surefoot.trainer.phases import BuiltPhase, Objective
from surefoot.trainer.totals import Term, number, terms_of

AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class LossModule(nn.Module):
    """What engines wrap. The loss runs inside it, so a call to any submodule is synchronised."""

    def __init__(self, model: nn.Module, compile_options: dict[str, Any] | None) -> None:
        super().__init__()
        self.model = model
        # Kept out of the module tree, where it would register every parameter twice.
        self._callable = [
            model if compile_options is None else torch.compile(model, **compile_options)
        ]

    def forward(self, function: Callable[..., Any], info: Info, data: Any) -> Any:
        returned = function(info, self._callable[0], data)
        if self._callable[0] is self.model:
            return returned
        # Under CUDA graphs, the model's next call writes over the memory of this one's outputs.
        return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, returned)


@dataclass(slots=True)
class Pass:
    """This process's part of a batch's result."""

    terms: list[Term] = field(default_factory=list)
    outputs: list[tuple[Any, ...]] = field(default_factory=list)
    """What each micro-batch gave for the metrics."""
    unit: float | None = None
    """The gradient is the weighted sum over this; None if it is the weighted mean already."""
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0

    def factor(self, weight: float) -> float:
        """Times this, the gradient is that of the mean over a batch of this weight."""
        return 1.0 if self.unit is None else self.unit / weight

    def add(self, loss: Loss, weight: Any) -> None:
        self.terms += terms_of(loss, weight)
        if loss.outputs is not None:
            outputs = loss.outputs if isinstance(loss.outputs, tuple | list) else (loss.outputs,)
            detached = (each.detach() if isinstance(each, Tensor) else each for each in outputs)
            self.outputs.append(tuple(detached))


class Passes:
    def __init__(
        self,
        model: nn.Module,
        wrapped: Callable[..., Any],
        strategy: Strategy,
        device: torch.device,
        *,
        precision: str,
        checkpointing: bool,
    ) -> None:
        self._group = strategy.topology.batch
        self._wrapped, self._strategy, self._device = wrapped, strategy, device
        self._model, self._autocast = model, AUTOCAST[precision]
        self._checkpointing, self._moves_data = checkpointing, device.type != "cpu"
        self._backup, self._recompute_backup = BufferBackup(model), BufferBackup(model)

    def call(self, function: Callable[..., Any], info: Info, data: Any) -> Any:
        """Run a function of the model and a micro-batch."""
        if self._moves_data:
            data = to_device(data, self._device)
        elif isinstance(data, dict | UserDict | list):
            data = copy.copy(data)  # a step may be redone, and a loss may pop its labels
        if self._autocast is None:
            return self._wrapped(function, info, data)
        with torch.autocast(self._device.type, self._autocast):
            return self._wrapped(function, info, data)

    def train(
        self,
        phase: BuiltPhase,
        batch: Batch,
        info: Info,
        *,
        seed: int,
        scale: float,
        draw: int,
        entering: Callable[[int], None],
    ) -> Pass:
        """`scale` multiplies the loss. `draw` counts earlier batches that made no step.

        `entering` is told the index of each micro-batch before its forward pass.
        """

        def seed_for(index: int) -> None:
            entering(index)
            reseed(seed, info.step, draw << 32 | index, Purpose.COMPUTE)

        if phase.objective.whole_batch is not None and batch.count > 1:
            return self._train_on_whole_batch(phase, batch, info, scale, seed_for)
        # One micro-batch is not scaled at all, which gives a plain loop's bits.
        result = Pass(unit=batch.samples if batch.count > 1 else None)
        for part in self._strategy.micro_batches(phase.trainable, batch):
            began = perf_counter()
            if not part.samples:
                self._backup.take()
            seed_for(part.index)
            loss = self._loss(phase.objective, info, part)
            weight = part.samples if loss.weight is None or not part.samples else loss.weight
            share = 1.0 if part.samples else 0.0
            if result.unit is not None or not loss.value.requires_grad:
                # This waits for the device if the weight is there: 0 must be known now.
                weight = number("A loss's weight", weight)
                share = weight / (result.unit or weight or 1)
            self._backward(loss.value, share * scale, began, result)
            if part.samples:
                result.add(loss, weight)
            else:
                self._backup.put_back()
        return result

    def evaluate(self, objective: Objective, batch: Batch, info: Info, result: Pass) -> None:
        outputs = []
        for part in batch.micro_batches:
            reseed(0, batch.number, part.index, Purpose.EVALUATE)
            if objective.whole_batch is not None:
                outputs.append(_tensors(self.call(objective.forward, info, part.data)))
                continue
            loss = self._loss(objective, info, part)
            if part.samples:
                result.add(loss, part.samples if loss.weight is None else loss.weight)
        if objective.whole_batch is not None:
            self._whole_loss(objective, batch, info, self._gather(batch, outputs), result)

    def _loss(self, objective: Objective, info: Info, part: MicroBatch) -> Loss:
        returned = self.call(objective.forward, info, part.take())
        if objective.whole_batch is not None:
            returned = objective.whole_batch(info, *_tensors(returned))
        return as_loss(returned)

    def _backward(self, loss: Tensor, scale: float, began: float, result: Pass) -> None:
        forward_done = perf_counter()
        if self._checkpointing:
            self._recompute_backup.take()
        if loss.requires_grad:
            self._strategy.backward(loss, scale)
        elif scale != 0:
            raise SurefootError(
                "The loss does not depend on any parameter that is being trained. "
                "Look for a detach(), an item() or a no_grad() on the way to it."
            )
        if self._checkpointing:
            self._recompute_backup.put_back()
        result.forward_seconds += forward_done - began
        result.backward_seconds += perf_counter() - forward_done

    def _train_on_whole_batch(
        self,
        phase: BuiltPhase,
        batch: Batch,
        info: Info,
        scale: float,
        seed_for: Callable[[int], None],
    ) -> Pass:
        """Gradient caching: differentiate the loss by the outputs, then replay each part."""
        objective = phase.objective

        def forward(part: MicroBatch) -> tuple[Tensor, ...]:
            seed_for(part.index)
            # Each part goes through twice, and the function may change it in place.
            data = part.take() if torch.is_grad_enabled() else copied(part.take())
            return _tensors(self.call(objective.forward, info, data))

        began, result = perf_counter(), Pass()
        self._backup.take()
        with torch.no_grad(), self._strategy.evaluating():
            # Cloned, as a row cut from a larger tensor would keep all of it in memory.
            mine = [tuple(each.clone() for each in forward(part)) for part in batch.micro_batches]
        self._backup.put_back()
        outputs = self._gather(batch, mine)
        for tensor in (tensor for tensors in outputs for tensor in tensors):
            tensor.requires_grad_(tensor.is_floating_point())
        seed_for(2**32 - 1)
        loss = self._whole_loss(objective, batch, info, outputs, result)
        if loss.value.requires_grad:
            (loss.value * scale).backward()
            if self._group.rank > 0:
                # Every process now has the whole gradient of a parameter that the loss itself
                # reads, such as a learned temperature. The sum must count it once.
                self._model.zero_grad()
        for part in self._strategy.micro_batches(phase.trainable, batch):
            if not part.samples:
                self._backup.take()
            cached = outputs[part.index if part.samples else 0]
            surrogate = torch.zeros((), device=self._device)
            for live, leaf in zip(forward(part), cached, strict=True):
                if live.requires_grad and leaf.grad is not None:
                    surrogate = surrogate + (live * (leaf.grad if part.samples else 0)).sum()
            self._backward(surrogate, float(part.samples > 0), began, result)
            began = perf_counter()
            if not part.samples:
                self._backup.put_back()
        return result

    def _gather(self, batch: Batch, outputs: list[tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
        """The outputs of all real micro-batches, in order, on every process."""
        real = [
            each for part, each in zip(batch.micro_batches, outputs, strict=True) if part.samples
        ]
        if self._group.size == 1:
            return real
        everyone = self._group.gather(to_device(real, "cpu"))
        return to_device([each for process in everyone for each in process], self._device)

    def _whole_loss(
        self,
        objective: Objective,
        batch: Batch,
        info: Info,
        outputs: list[tuple[Tensor, ...]],
        result: Pass,
    ) -> Loss:
        assert objective.whole_batch is not None
        try:
            joined = [torch.cat(column) for column in zip(*outputs, strict=True)]
        except (RuntimeError, ValueError) as error:
            raise SurefootError(
                f"The outputs of BatchLoss's forward cannot be joined by rows ({error}). "
                "Give each tensor a row for each sample, and the same other sizes in every batch."
            ) from error
        loss = as_loss(objective.whole_batch(info, *joined))
        if self._group.rank == 0:  # every process has computed the same loss
            result.add(loss, batch.samples if loss.weight is None else loss.weight)
        return loss


def _tensors(returned: Any) -> tuple[Tensor, ...]:
    tensors = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
        raise SurefootError(
            "BatchLoss's forward must return a tensor or a tuple of tensors, "
            "each with a row for each sample."
        )
    return tensors
