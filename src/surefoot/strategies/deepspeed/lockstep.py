"""ZeRO needs every process to do the same thing, and does not check. These classes do.

It matches collectives by their order alone. A process that goes its own way either breaks the
job with no reason given, or has one parameter's numbers added to another's.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import SurefootError
from surefoot.group import Group
from surefoot.strategies.base import graph


class Uses:
    """Each backward pass must reach every trained parameter, in the same order everywhere."""

    def __init__(
        self, model: nn.Module, parameters: Sequence[Tensor], group: Group, undo: ExitStack
    ) -> None:
        trained = {parameter for parameter in parameters if parameter.numel()}
        self._names = [name for name, p in model.named_parameters() if p in trained]
        self._indices = {p: i for i, p in enumerate(p for p in model.parameters() if p in trained)}
        self._group = group
        self._arrivals: list[int] | None = None
        self.reset()
        for parameter, index in self._indices.items():
            hook = parameter.register_post_accumulate_grad_hook(partial(self._arrived, index))
            undo.callback(hook.remove)

    def reset(self) -> None:
        self._order, self._missed = 0, -1

    def _arrived(self, index: int, _: Tensor) -> None:
        if self._arrivals is None:
            raise SurefootError(
                f"{self._names[index]} got a gradient outside the model's own backward pass, which "
                "DeepSpeed cannot follow. Return the loss instead of calling backward(), and use "
                "parameters in a BatchLoss's forward, not in its loss."
            )
        self._arrivals.append(index)

    def require(self, loss: Tensor | None) -> None:
        """Agree that the loss depends on every parameter, before a pass that could not end."""
        leaves = set() if loss is None else _leaves(loss)
        unused = (i for p, i in self._indices.items() if leaves is not None and p not in leaves)
        self._refuse_unused(self._group.exchange(next(unused, -1)))

    @contextmanager
    def backward(self) -> Iterator[None]:
        arrivals: list[int] = []
        self._arrivals = arrivals
        try:
            yield
        finally:
            self._arrivals = None
        self._order = zlib.crc32(repr(arrivals).encode(), self._order)
        self._missed = min(set(self._indices.values()).difference(arrivals), default=self._missed)

    def summary(self) -> list[int]:
        return [self._missed, self._order]

    def compare(self, summaries: list[list[int]], *, ordered: bool) -> None:
        """Check what the step's backward passes did, from every process's `summary`."""
        self._refuse_unused([missed for missed, _ in summaries])
        if ordered and len({order for _, order in summaries}) > 1:
            raise SurefootError(
                "The processes used the model's parameters in different orders, so DeepSpeed "
                'would add up gradients that do not belong together. Use strategy="ddp".'
            )

    def _refuse_unused(self, indices: list[int]) -> None:
        for rank, index in enumerate(indices):
            if index >= 0:
                where = f" on rank {rank}" if len(indices) > 1 else ""
                raise SurefootError(
                    f"The loss of a micro-batch{where} does not depend on {self._names[index]}. "
                    "ZeRO would update it all the same, so every micro-batch must use every "
                    "trainable parameter. If it is never used, freeze it with "
                    'requires_grad_(False); otherwise use strategy="ddp" or "fsdp".'
                )


def _leaves(loss: Tensor) -> set[Tensor] | None:
    """The parameters in a loss's graph. None if a reentrant checkpoint hides part of it."""
    nodes = graph(loss)
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes):
        return None
    return {node.variable for node in nodes if hasattr(node, "variable")}


class Calls:
    """At stage 3 a call to a module gathers its weights, so all processes must make the same calls.

    They compare each call before they make it. That would slow training, so there they do it in
    the first pass only, and each holds its later passes to that one.
    """

    def __init__(self, model: nn.Module, group: Group, undo: ExitStack) -> None:
        self._group = group
        self._names: list[str] = []
        self._agreed: list[int] | None = None
        self._made: list[int] | None = None
        # Modules without weights too: any call that it did not foresee changes what it prefetches.
        for index, (name, module) in enumerate(model.named_modules()):
            check = torch.compiler.disable(partial(self._call, index))
            undo.callback(module.register_forward_pre_hook(check, prepend=True).remove)
            self._names.append(name or "the model")
        self._names.append("nothing more")

    @contextmanager
    def forward(self) -> Iterator[None]:
        training = torch.is_grad_enabled()
        self._made, self._expected = [], self._agreed if training else None
        try:
            yield
            self._call(len(self._names) - 1)
            if training:
                self._agreed = self._made
        finally:
            self._made = None

    def _call(self, index: int, *_: Any) -> None:
        if self._made is None:  # activation checkpointing is running it again
            return
        if self._expected is None:
            calls = self._group.exchange(index)
            if other := next((rank for rank, call in enumerate(calls) if call != calls[0]), 0):
                raise self._refusal(other, calls[other], "rank 0 calls", calls[0])
        elif index != (expected := self._expected[len(self._made)]):
            raise self._refusal(self._group.rank, index, "earlier passes called", expected)
        self._made.append(index)

    def _refusal(self, rank: int, call: int, others: str, expected: int) -> SurefootError:
        return SurefootError(
            f"Rank {rank} calls {self._names[call]} where {others} {self._names[expected]}. ZeRO "
            "stage 3 needs the same modules in the same order in every pass on every process. "
            'Use stage 2, or strategy="ddp" or "fsdp".'
        )
