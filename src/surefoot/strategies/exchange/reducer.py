"""Summing gradients over processes, in buckets whose layout depends on the model alone.

torch's DistributedDataParallel rearranges its buckets after the first step of each start, which
changes the order of additions, and so the bits of a resumed run. It also fixes the trainable
parameters when it is built, which phases change.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from surefoot.group import Group
from surefoot.strategies.exchange.buckets import Bucket, partition


class Reducer:
    """Each bucket but the last is sent as soon as the backward pass has filled it."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        sparse: Collection[Tensor],
        group: Group,
        bucket_bytes: float,
    ) -> None:
        self._group = group
        self._sparse = [p for p in parameters if p in sparse]
        dense = [p for p in reversed(parameters) if p not in sparse]
        self._buckets = [Bucket(members) for members in partition(dense, bucket_bytes)]
        self._hooks: list[Any] = []
        self._reset()

    def _reset(self) -> None:
        self._works: list[Any] = []
        self._used: list[bool] = []
        self._awaited: list[set[int]] = []

    def overlap(self) -> None:
        """The next backward pass is the step's last, so full buckets need not wait for its end."""
        early = self._buckets[:-1]
        self._hooks = self._hooks or [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, index))
            for index, bucket in enumerate(early)
            for parameter in bucket.parameters
        ]
        self._awaited = [set(map(id, bucket.parameters)) for bucket in early]

    def _arrived(self, index: int, parameter: Tensor) -> None:
        if self._awaited:
            self._awaited[index].discard(id(parameter))
            # Always in one order, as collectives are matched by their order alone.
            while len(self._works) < len(self._awaited) and not self._awaited[len(self._works)]:
                self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._works)]
        self._used += bucket.take()
        self._works.append(dist.all_reduce(bucket.data, async_op=True))

    def finish(self) -> None:
        """Leave the sums as the gradients, and None where no process used a parameter."""
        while len(self._works) < len(self._buckets):
            self._send_next()
        # A reentrant checkpoint can add to a gradient after its bucket has gone.
        late = any(p.grad is not None for bucket in self._buckets for p in bucket.parameters)
        # The flags go from host to host: reading them from a bucket would wait for its device.
        *used, any_late = self._group.max([*self._used, late])
        for work in self._works:
            work.wait()
        self._reset()

        if any_late:
            self._add_late()
        for bucket in self._buckets:
            bucket.give(used)
            del used[: len(bucket.parameters)]
        if self._sparse:
            self._sum_sparse()

    def _add_late(self) -> None:
        for bucket in self._buckets:
            rest = Bucket(bucket.parameters)
            rest.take()
            dist.all_reduce(rest.data)
            bucket.data += rest.data

    def _sum_sparse(self) -> None:
        mine = [None if p.grad is None else p.grad.cpu() for p in self._sparse]
        for parameter, *parts in zip(self._sparse, *self._group.gather(mine), strict=True):
            # Dense ones first: a table that is tied to a dense layer has a dense gradient.
            found = sorted((part for part in parts if part is not None), key=lambda t: t.is_sparse)
            parameter.grad = sum(found[1:], found[0]).to(parameter.device) if found else None

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
