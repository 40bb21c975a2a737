"""Summing gradients over processes, in buckets whose layout depends on the model alone.

torch's DistributedDataParallel rearranges its buckets after the first step of each start, which
changes the order of additions, and so the bits of a resumed run. It also fixes the trainable
parameters when it is built, which phases change.
"""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from surefoot.group import Group
from surefoot.strategies.flat import Flat, partition

# Fixed, as a bucket's length decides the order in which its elements are added.
_NOTE_BYTES = 320


class Reducer:
    """One learner's buckets. Each but the last sets off as soon as the backward pass fills it.

    On the CPU the last also carries which parameters were used, and a note from each process, one
    byte to an element with zeros from the others. A small model's step is then one collective.
    """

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
        *early, last = partition(dense, bucket_bytes) or [[]]
        if not last or last[0].dtype not in (torch.float32, torch.float64):
            early += [last] if last else []
            last = [torch.zeros(0, device=parameters[0].device)]
        self._early = [Flat(members) for members in early]
        flags = sum(map(len, early)) + len(last) + 1
        self._last = Flat(last, tail=flags + _NOTE_BYTES * group.size)
        self._in_tail = self._last.data.is_cpu
        self._hooks: list[Any] = []
        self.reset()

    def reset(self) -> None:
        self._works: list[Any] = []
        self._used: list[bool] = []
        self._awaited: list[set[int]] = []

    def overlap(self) -> None:
        """The next backward pass is the step's last, so full buckets need not wait for its end."""
        self._hooks = self._hooks or [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, index))
            for index, bucket in enumerate(self._early)
            for parameter in bucket.parameters
        ]
        self._awaited = [set(map(id, bucket.parameters)) for bucket in self._early]

    def _arrived(self, index: int, parameter: Tensor) -> None:
        if self._awaited:
            self._awaited[index].discard(id(parameter))
            # Always in one order, as collectives are matched by their order alone.
            while len(self._works) < len(self._early) and not self._awaited[len(self._works)]:
                self._send_next()

    def _send_next(self) -> None:
        bucket = self._early[len(self._works)]
        self._used += bucket.take()
        self._works.append(dist.all_reduce(bucket.data, async_op=True))

    def flush(self) -> None:
        """Send the early buckets that the backward pass did not fill."""
        self._awaited = []
        while len(self._works) < len(self._early):
            self._send_next()

    def finish(self, note: Callable[[], Any]) -> list[Any] | None:
        """Leave the sums as the gradients. Returns every process's note, if they all fitted."""
        self.flush()
        # A reentrant checkpoint can add to a gradient after its bucket has gone.
        late = [p for bucket in self._early for p in bucket.parameters if p.grad is not None]
        mine = [*self._used, *self._last.take(), bool(late)]
        send = self._send_in_tail if self._in_tail else self._send_beside
        (*used, any_late), notes = send(mine, note())
        for work in self._works:
            work.wait()
        self.reset()

        if any_late:
            self._add_late()
        first = 0
        for bucket in (*self._early, self._last):
            bucket.give(used[first : first + len(bucket.parameters)])
            first += len(bucket.parameters)
        if self._sparse:
            self._sum_sparse()
        return notes

    def _send_in_tail(self, flags: list[bool], note: Any) -> tuple[list[Any], list[Any] | None]:
        last, count = self._last, len(flags)
        tail = np.zeros(len(last.tail), np.float32)
        tail[:count] = flags
        text = json.dumps(note, separators=(",", ":")).encode()
        if len(text) <= _NOTE_BYTES:
            start = count + _NOTE_BYTES * self._group.rank
            tail[start : start + len(text)] = np.frombuffer(text, np.uint8)
        last.tail.copy_(torch.from_numpy(tail))
        dist.all_reduce(last.data)
        tail = last.tail.numpy()
        rows = tail[count:].astype(np.uint8).reshape(-1, _NOTE_BYTES)
        notes = [row.tobytes().rstrip(b"\0") for row in rows]
        return tail[:count].tolist(), json.loads(b"[%s]" % b",".join(notes)) if all(notes) else None

    def _send_beside(self, flags: list[bool], note: Any) -> tuple[list[Any], list[Any] | None]:
        """From host to host, as reading the tail of a GPU's bucket would wait for the device."""
        dist.all_reduce(self._last.data)
        everyone = self._group.exchange(["".join("01"[flag] for flag in flags), note])
        columns = zip(*(text for text, _ in everyone), strict=True)
        return ["1" in column for column in columns], [each for _, each in everyone]

    def _add_late(self) -> None:
        for bucket in self._early:
            rest = Flat(bucket.parameters)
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
