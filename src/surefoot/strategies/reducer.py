"""Summing gradients over processes, in buckets whose layout depends on the model alone.

torch's DistributedDataParallel rearranges its buckets after the first step of each start, which
changes the order of additions, and so the bits of a resumed run. It also fixes the trainable
parameters when it is built, which phases change.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surefoot import _torch
from surefoot.group import Group

BUCKET_BYTES = 25 * 2**20
# Fused kernels take their quick path only on aligned memory.
_ALIGNMENT = 8


def partition(tensors: Iterable[Tensor], most_bytes: float) -> list[list[Tensor]]:
    """Runs of tensors of one type and device, ordered by their last member."""
    groups: list[list[Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        members, size = filling.pop(kind, ([], 0))
        members.append(tensor)
        if size + tensor.nbytes >= most_bytes:
            groups.append(members)
        else:
            filling[kind] = members, size + tensor.nbytes
    return groups + [members for members, _ in filling.values()]


class Bucket:
    """Room for some parameters' gradients, each in its parameter's layout, and then a `tail`."""

    def __init__(self, parameters: Sequence[Tensor], *, tail: int = 0, multiple: int = 1) -> None:
        self.parameters = list(parameters)
        starts = [0]
        for parameter in parameters:
            starts.append(starts[-1] + _round_up(parameter.numel(), _ALIGNMENT))
        self.data = parameters[0].new_zeros(_round_up(starts[-1] + tail, multiple))
        self.tail = self.data[starts[-1] : starts[-1] + tail]
        self.views = [
            self.data.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start)
            for p, start in zip(parameters, starts, strict=False)
        ]

    def take(self) -> list[bool]:
        """Move the gradients in, with zeros where there is none. Says which there were."""
        found = [parameter.grad is not None for parameter in self.parameters]
        views, gradients = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (grad := parameter.grad) is None:
                view.zero_()
            else:
                views.append(view)
                gradients.append(grad.to_dense() if grad.is_sparse else grad)
            parameter.grad = None
        _torch.copy_each(views, gradients)
        return found

    def give(self, used: Iterable[object]) -> None:
        """Make the views the gradients. An optimizer must see None where nothing used one."""
        for parameter, view, is_used in zip(self.parameters, self.views, used, strict=False):
            parameter.grad = view if is_used else None


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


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
