"""The strategy protocol, written as the strategy for one process. Others override parts of it.

Once: `join`, `building`, `materialise`. Each fit: `start`, `entries`, `resume`, steps, and `close`.
Each step: a forward pass and `backward` for each of `micro_batches`; `norm`; then `update` or
`discard`. Every process makes the same calls.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surefoot import _torch
from surefoot.data import Batch, MicroBatch, open_feed
from surefoot.engines import Engine
from surefoot.errors import SurefootError
from surefoot.group import Group, Topology, launched_size
from surefoot.strategies.values import (
    Context,
    Ending,
    Fit,
    Gradient,
    Job,
    Started,
    Trainable,
    Update,
)


class Strategy:
    name = "single"
    engine = Engine(Topology())
    """What `join` gave."""

    @property
    def topology(self) -> Topology:
        return self.engine.topology

    @property
    def group(self) -> Group:
        return self.topology.world

    def join(self) -> Engine:
        """Find the other processes, and say how they are to hold the tensors."""
        if launched_size() > 1:
            raise SurefootError(
                f'strategy="{self.name}" was started on {launched_size()} processes, which would '
                'all write to one folder. Use strategy="ddp", or start one process.'
            )
        return self.engine

    def building(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the function that builds the model."""
        return contextlib.nullcontext()

    def materialise(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        """Put the model on its device, or refuse the job. It may swap the parameters.

        `module` holds the model and runs the loss. Returns what to call in its place.
        """
        if job.moves_model:
            job.model.to(job.device)
        return module

    def start(self, fit: Fit) -> Started:
        """Take the optimizers, and open this process's batches."""
        feed = open_feed(fit.data, fit.loading, fit.seed, self.topology.batch)
        return Started(feed, fit.seed, fit.target, feed.describe())

    def entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        """The state to save, with any that the strategy itself carries from step to step."""
        return entries

    def resume(self, context: Context) -> int:
        """Called after each restore and rollback. Returns how many steps to jump ahead."""
        return 0

    def micro_batches(self, trainable: Trainable, batch: Batch) -> Iterator[MicroBatch]:
        """Begin a step. The caller does each one's forward and backward pass before the next."""
        return iter(batch.micro_batches)

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a pass over data without gradients."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor, scale: float) -> None:
        """Add `scale` times the loss's gradient to a sum. With 0, a NaN adds nothing either."""
        if scale != 0:
            (loss if scale == 1 else loss * scale).backward()

    def norm(self, trainable: Trainable, norm_type: float) -> Tensor | float:
        """Finish the sum over all processes, and give its norm: non-finite if any part of it is."""
        return self.engine.norm(trainable.gradients(), norm_type)

    def update(self, trainable: Trainable, gradient: Gradient) -> Update:
        """Apply the sum, and move the schedule on."""
        _torch.scale_each(trainable.gradients(), gradient.scale * gradient.clipping)
        trainable.optimizer.step()
        trainable.advance()
        return Update()

    def discard(self, trainable: Trainable, *, rollback: bool = False) -> Update:
        """Drop the sum, if there is one. The step is skipped, unless a rollback follows."""
        if rollback:
            trainable.drop_gradients()
        else:
            trainable.advance()
        return Update()

    def close(self, ending: Ending) -> None:
        """End whatever `start` began."""


def graph(loss: Tensor) -> set[Any]:
    """The nodes that the loss's backward pass will run."""
    nodes, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return nodes


@contextlib.contextmanager
def adding_nothing_if(idle: bool, loss: Tensor) -> Iterator[None]:
    """Make a backward pass add zeros, for an engine whose other processes wait for its collectives.

    Scaling the loss by 0 would not do: 0 times NaN is NaN.
    """

    def zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else torch.zeros_like(each) for each in gradients)

    # A node with a `variable` is where a parameter's gradient is accumulated.
    nodes = graph(loss) if idle else ()
    hooks = [node.register_prehook(zeros) for node in nodes if hasattr(node, "variable")]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
