"""Fully sharded data parallel: each process holds some rows of every parameter and moment."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from surefoot.data import Batch, MicroBatch
from surefoot.errors import SurefootError
from surefoot.group import Group, join
from surefoot.run.session import Session
from surefoot.strategies.base import Job, Learner, Strategy, total_norm
from surefoot.strategies.reducer import Reducer
from surefoot.strategies.replicas import SavedBuffers, replicate
from surefoot.strategies.sharded import Sharded


class FSDP(Strategy):
    """On one process there is nothing to shard, and it does exactly what `single` does.

    FSDP takes the mean over processes, and on gloo cannot be told not to. The norm and the update
    turn that into the sum: scaling the loss instead would make fp16 overflow sooner.
    """

    name = "fsdp"

    def __init__(self, blocks: bool = True) -> None:
        if not isinstance(blocks, bool):
            raise SurefootError(f"fsdp's blocks must be true or false, not {blocks!r}.")
        self._by_blocks = blocks
        self._sharded: Sharded | None = None
        self._awaits_backward = False

    def join(self) -> Group:
        self.group = join()
        self.always_backward = self.places_model = self.group.size > 1
        return self.group

    def conditions(self) -> dict[str, Any]:
        return {"blocks": self._by_blocks}

    def wrap(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        if self.group.size == 1:
            return module
        _refuse_what_cannot_be_sharded(job.model)
        replicate(job.model, self.group, job.device)
        # One kernel cannot take both sharded and plain tensors.
        self.fused_optimizers = all(parameter.ndim for parameter in job.model.parameters())
        sharded = self._sharded = Sharded(job.model, self.group, job.device, blocks=self._by_blocks)
        self._job, self._buffers = job, SavedBuffers(job.model)
        self._parameters = list(job.model.parameters())

        def call(*arguments: Any) -> Any:
            returned = sharded.run(lambda: module(*arguments))
            if not self._awaits_backward:
                sharded.finish()
            return returned

        return call

    def attach(self, learners: Sequence[Learner]) -> None:
        for learner in learners if self._sharded else ():
            if isinstance(learner.optimizer, torch.optim.Adafactor):
                raise SurefootError(
                    "Adafactor's factored moments cannot be sharded by rows. "
                    'Use strategy="ddp", or another optimizer.'
                )

    def begin(self, learner: Learner, batch: Batch) -> None:
        if self._sharded is not None:
            self._sharded.used.clear()
            self._scalars = [p for p in learner.parameters if not isinstance(p, DTensor)]

    @contextlib.contextmanager
    def micro_batch(self, part: MicroBatch, last: bool) -> Iterator[None]:  # type: ignore[override]
        self._awaits_backward = True
        try:
            yield
            if self._awaits_backward and self._sharded is not None:
                self._sharded.backward(None)  # the others' passes may still need this process
        finally:
            self._awaits_backward = False

    def backward(self, loss: Tensor, scale: float) -> None:
        if self._sharded is None:
            return super().backward(loss, scale)
        self._awaits_backward = False
        self._sharded.counts_use = scale != 0
        unused = [p for p in self._scalars if p.grad is None and scale == 0]
        self._sharded.backward(loss * scale)
        for parameter in unused:
            parameter.grad = None
        return None

    def carry(self, learner: Learner, note: Callable[[], Any]) -> list[Any] | None:
        if self._sharded is None:
            return None
        if self._scalars:  # FSDP cannot shard these, so every process has them
            Reducer(self._scalars, (), self.group, math.inf).finish(list)
            for grad in (p.grad for p in self._scalars if p.grad is not None):
                grad /= self.group.size
        used = self._sharded.used
        mine = "".join("01"[parameter in used] for parameter in self._parameters)
        everyone = self.group.exchange([mine, self._buffers.layout(), note()])
        self._buffers.level([layout for _, layout, _ in everyone], self.group, self._job.device)
        for index, parameter in enumerate(self._parameters):
            # Zeros would still move it, through weight decay and momentum.
            if parameter.ndim and not any(flags[index] == "1" for flags, _, _ in everyone):
                parameter.grad = None
        return [each for _, _, each in everyone]

    def gradient_norm(self, learner: Learner, norm_type: float) -> Tensor | float:
        if self._sharded is None:
            return super().gradient_norm(learner, norm_type)
        gradients = [g for g in _local_gradients(learner) if g.numel() and g.ndim]
        if self.group.rank == 0:
            gradients += [p.grad for p in self._scalars if p.grad is not None]
        norms = self.group.exchange(float(total_norm(gradients, norm_type)))
        norm = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), norm_type)
        return (norm * self.group.size).float()

    def update(self, learner: Learner, factor: float, session: Session, totals: Any) -> int:
        factor *= self.group.size
        if factor != 1 and (gradients := _local_gradients(learner)):
            torch._foreach_mul_(gradients, factor)
        return super().update(learner, 1, session, totals)


def _local_gradients(learner: Learner) -> list[Tensor]:
    gradients = (p.grad for p in learner.parameters if p.grad is not None)
    return [grad.to_local() if isinstance(grad, DTensor) else grad for grad in gradients]


def _refuse_what_cannot_be_sharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise SurefootError(
                f"{name} has sparse gradients, which fsdp cannot shard. "
                'Build it with sparse=False, or use strategy="ddp".'
            )
    kinds = {str(p.dtype) for p in model.parameters() if p.requires_grad and p.ndim}
    if len(kinds) > 1 or any("complex" in kind for kind in kinds):
        raise SurefootError(
            f"fsdp needs trainable parameters of one real type, not {' and '.join(sorted(kinds))}. "
            'Convert the model, or use strategy="ddp".'
        )
