"""The strategy protocol, written as the strategy for one process. Others override parts of it.

Once, in this order: `join`, `wrap`, `attach`. At each start: `entries`, `loading`, `plan`,
`resume`. Each step: `begin`; `micro_batch` around each forward pass and its `backward`; `carry`;
`gradient_norm`; then `update`, `skip` or `abandon`. Every process makes the same calls.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.optim import Optimizer

from surefoot.data import Batch, Loading, MicroBatch
from surefoot.errors import SurefootError
from surefoot.group import Group, launched_size
from surefoot.run.options import Target
from surefoot.run.session import Session
from surefoot.strategies import direct

_NO_CONTEXT = contextlib.nullcontext()
_is_sparse = attrgetter("is_sparse")


class Schedule(Protocol):
    def step(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """What a strategy is asked to run, so that it can refuse what it cannot."""

    model: nn.Module
    device: torch.device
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


@dataclass
class Learner:
    """What one phase trains, and how."""

    name: str
    parameters: list[nn.Parameter]
    optimizer: Optimizer
    schedule: Schedule | None
    joins_gradients: bool = False
    """Whether to take the 2-norm of all gradients at once. It rounds unlike `clip_grad_norm_`."""

    def advance(self) -> None:
        """Drop the gradients, and move the schedule on."""
        for parameter in self.parameters:
            parameter.grad = None
        if self.schedule is not None:
            self.schedule.step()


class Strategy:
    name = "single"
    fused_optimizers = True
    """Whether a named optimizer may use its fused kernel."""
    always_backward = False
    """Whether a micro-batch of weight 0 still needs its backward pass, for the collectives."""
    places_model = False
    """Whether `wrap` moves the model to its device, because all of it may not fit there."""
    clips = False
    """Whether `update` clips the gradient, because it adds that of other batches first."""
    steady_optimizers = True
    """Whether an optimizer's state changes only inside `update`."""

    group: Group
    """The processes that share each batch."""

    def join(self) -> Group:
        if launched_size() > 1:
            raise SurefootError(
                f'strategy="{self.name}" was started on {launched_size()} processes, which would '
                'all write to one folder. Use strategy="ddp", or start one process.'
            )
        self.group = Group()
        return self.group

    def wrap(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        """Wrap the module that holds the model and runs the loss. It may swap the parameters."""
        return module.forward  # it has no hooks, and looking for them takes time

    def attach(self, learners: Sequence[Learner]) -> None:
        """Take the optimizers, which were built on the wrapped model."""

    def conditions(self) -> dict[str, Any]:
        """Options that change the bits. "repeatable": False means that no resume keeps them."""
        return {}

    def loading(self, loading: Loading, seed: int, session: Session) -> tuple[Loading, int]:
        """How this process makes batches, and the seed of its samples and random numbers."""
        return loading, seed

    def plan(self, target: Target, data: dict[str, Any]) -> tuple[Target, dict[str, Any]]:
        """How far the run goes, and the description of its data that a resume compares."""
        return target, data

    def entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The state to save. An engine with a layout of its own puts `Entry`s in."""
        return entries

    def resume(self, session: Session) -> int:
        """Called after each restore and rollback. Returns the step to go on from."""
        return session.step

    def begin(self, learner: Learner, batch: Batch) -> None:
        """Start a step. Only the learner's parameters require gradients."""

    def micro_batch(self, part: MicroBatch, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Surrounds one forward and backward pass. `last` is this process's last in the step."""
        return _NO_CONTEXT

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a pass over data without gradients."""
        return _NO_CONTEXT

    def backward(self, loss: Tensor, scale: float) -> None:
        """Add `scale` times the loss's gradient to a sum over all micro-batches and processes."""
        direct.backward(loss if scale == 1 else loss * scale)

    def carry(self, learner: Learner, note: Callable[[], Any]) -> list[Any] | None:
        """End the backward passes of a step.

        An engine that talks here anyway can return every process's `note()`, a small JSON value,
        by rank. That saves the step a collective of its own.
        """
        return None

    def gradient_norm(self, learner: Learner, norm_type: float) -> Tensor | float:
        """The norm of that sum, the same on every process. Non-finite if any part of it is."""
        gradients = [grad for p in learner.parameters if (grad := p.grad) is not None]
        if learner.joins_gradients and gradients and not any(map(_is_sparse, gradients)):
            joined = _flatten_dense_tensors(gradients)
            return joined.dot(joined).item() ** 0.5
        return total_norm(gradients, norm_type)

    def update(self, learner: Learner, factor: float, session: Session, totals: Any) -> int:
        """Apply the sum times `factor`, advance the learner, and return the step reached."""
        if factor != 1:
            gradients = [grad for p in learner.parameters if (grad := p.grad) is not None]
            if gradients:
                torch._foreach_mul_(gradients, factor)
        direct.step(learner.optimizer)
        learner.advance()
        return session.step + 1

    def skip(self, learner: Learner, session: Session) -> int:
        """Drop the sum, if a step was begun, and return the step reached."""
        learner.advance()
        return session.step + 1

    def abandon(self, learner: Learner) -> None:
        """Forget any step under way, because a rollback follows."""
        for parameter in learner.parameters:
            parameter.grad = None

    def report(self, values: dict[str, Any]) -> None:
        """Add to the values that are logged when the step advances."""

    def close(self) -> None:
        """End whatever this start of the run began."""


def total_norm(gradients: list[Tensor], norm_type: float) -> Tensor:
    """The value that `clip_grad_norm_` computes, without its per-call sorting of tensors."""
    if not gradients:
        return torch.zeros(())
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
    norms = torch._foreach_norm(dense, norm_type)
    if not dense[0].is_cpu:
        norms = tuple(norm.to(dense[0].device) for norm in norms)
    return torch.linalg.vector_norm(torch.stack(norms), norm_type)
