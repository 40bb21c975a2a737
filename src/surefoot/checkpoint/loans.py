"""Reading a CPU tensor as it was at a save, while training goes on with it.

A loan is a copy-on-write clone. It shares the tensor's memory, and costs nothing if it is returned
before the next write. If a write comes first, through `.data` or any other view, torch moves the
tensor to new memory, and the loan keeps the old values.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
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

    def allow(self, optimizers: Iterable[Optimizer]) -> list[Tensor]:
        """Lend only these optimizers' weights and state, which seldom change before an update."""
        tensors = list(filter(_is_lendable, _updated_by(optimizers))) if KNOWN_TORCH else []
        self._allowed = set(map(_storage_id, tensors)) - self._written_early
        return tensors

    def borrow(self, tensor: Tensor) -> Tensor | None:
        """The tensor's present values until `give_back`, or None if they must be copied now."""
        if not (_is_lendable(tensor) and _storage_id(tensor) in self._allowed):
            return None
        tensor = tensor.detach()  # it keeps this storage, even if the parameter is given another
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


def _updated_by(optimizers: Iterable[Optimizer]) -> Iterator[Any]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                yield parameter
                if isinstance(state := optimizer.state.get(parameter), dict):
                    yield from state.values()


def _is_lendable(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.is_nested:
        return False
    if tensor.layout is not torch.strided or tensor.nbytes < _LEAST_BYTES:
        return False
    # NumPy and other processes write without torch knowing. NumPy's view fixes a storage's size.
    storage = tensor.untyped_storage()
    return storage.nbytes() == tensor.nbytes and storage.resizable() and not storage.is_shared()


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
