"""Reading an optimizer's CPU state as it was at a save, while training goes on.

A loan is a copy-on-write clone. It shares the tensor's memory, and costs nothing if it is returned
before the next write. If a write comes first, through `.data` or any other view, torch moves the
tensor to new memory, and the loan keeps the old values.

Weights are never lent. Some kernels move a tensor that they only read, as LSTM's do, and torch
aborts if two threads do that at once. Resizing a lent tensor's memory fails too.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot.checkpoint.tensors import KNOWN_TORCH

# A smaller tensor is copied in about the time that a loan takes.
_LEAST_BYTES = 2**18


class Loans:
    """For the training thread alone: torch has a race if two threads let go of one loan at once."""

    def __init__(self) -> None:
        self._allowed: set[int] = set()
        self._written_early: set[int] = set()
        self._open: list[tuple[Tensor, Tensor]] = []

    def allow(self, optimizers: Iterable[Optimizer]) -> None:
        """Choose what to lend. Call this before the snapshot, whose views would rule all out."""
        states = (state for each in optimizers for state in each.state.values())
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        lendable = filter(_is_lendable, values) if KNOWN_TORCH else ()
        self._allowed = set(map(_storage_id, lendable)) - self._written_early

    def borrow(self, tensor: Tensor) -> Tensor | None:
        """The tensor's present values until `give_back`, or None if they must be copied now."""
        if not (self._allowed and _is_dense(tensor) and _storage_id(tensor) in self._allowed):
            return None
        try:
            loan = torch._lazy_clone(tensor)
        except RuntimeError:  # its memory comes from an allocator that cannot share it
            return None
        self._open.append((tensor, loan))
        return loan

    def give_back(self) -> None:
        """Call this once nothing else holds a loan."""
        lent, self._open = [tensor for tensor, _ in self._open], []
        # Moving a tensor takes more time and memory than copying it, so it happens only once.
        moved = (t for t in lent if not torch._C._is_cow_tensor(t))  # type: ignore[attr-defined]
        self._written_early.update(map(_storage_id, moved))
        for tensor in lent:
            tensor.data_ptr()  # as the only owner left, it takes its memory back in place


def _is_dense(value: Any) -> bool:
    if type(value) is not Tensor:
        return False
    return value.is_cpu and value.layout is torch.strided and not value.is_nested


def _is_lendable(value: Any) -> bool:
    """Not if anything else can reach its memory: NumPy, DLPack and other processes do so unseen."""
    if not _is_dense(value) or value.nbytes < _LEAST_BYTES:
        return False
    storage = value.untyped_storage()
    # The storage's two users are the tensor and the object just above.
    alone = value._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2
    return alone and storage.resizable() and not storage.is_shared()


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
