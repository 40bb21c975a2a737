"""Keeping every process's copy of a model equal to the first's."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn

from surefoot import _torch
from surefoot.errors import SurefootError
from surefoot.group import Group
from surefoot.state.tensors import is_distributed
from surefoot.strategies.reducer import BUCKET_BYTES, partition


def replicate(model: nn.Module, group: Group, device: torch.device) -> None:
    """Give every process the first one's weights, which matters if they were built unseeded."""
    for name, parameter in model.named_parameters():
        if is_distributed(parameter):
            raise SurefootError(
                f"{name} is sharded already. Give the Trainer the bare model, with "
                'strategy="fsdp"; or keep your own sharding, and your own loop, with surefoot.Run.'
            )
        if nn.parameter.is_lazy(parameter):
            raise SurefootError(
                f"The parameter {name!r} has no shape yet. "
                "Pass one batch through the model before the run starts."
            )
    if device.type == "mps":
        raise SurefootError('Several processes cannot train on MPS. Pass device="cpu".')
    named = chain(model.named_parameters(), SavedBuffers(model).named().items())
    shapes = [f"{name} {list(tensor.shape)} {tensor.dtype}" for name, tensor in named]
    first = group.broadcast(shapes)

    def compare() -> None:
        for theirs, mine in zip_longest(first, shapes, fillvalue="nothing"):
            if theirs != mine:
                raise SurefootError(
                    f"The processes built different models: rank 0 has {theirs} where rank "
                    f"{group.rank} has {mine}. Build the same model on every process."
                )

    group.each(compare)
    for members in partition(chain(model.parameters(), SavedBuffers(model)()), BUCKET_BYTES):
        share(members, device)


class SavedBuffers:
    """The buffers that a checkpoint holds. The others are caches, and may differ by process."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (f"{path}.{name}".lstrip("."), _torch.buffer_table(module), name)
            for path, module in model.named_modules()
            for name in _torch.saved_buffer_names(module)
        ]

    def named(self) -> dict[str, Tensor]:
        # Looked up each time, as a forward pass may put another tensor in a buffer's place.
        found = ((key, owner[name]) for key, owner, name in self._slots)
        return {key: buffer for key, buffer in found if buffer is not None and not buffer.is_sparse}

    def __call__(self) -> list[Tensor]:
        return list(self.named().values()) if self._slots else []

    def level(self, group: Group, device: torch.device) -> None:
        """Take the first process's values, which are the ones that checkpoints hold."""
        if group.size == 1 or not self._slots:
            return
        shapes = group.exchange(hash(tuple(buffer.shape for buffer in self())))
        if len(set(shapes)) > 1:  # gloo would fill a larger buffer only in part, and say nothing
            found = group.gather({key: buffer.shape for key, buffer in self.named().items()})
            name = next(k for k, _, _ in self._slots if len({each.get(k) for each in found}) > 1)
            raise SurefootError(
                f"The buffer {name} now has different shapes on different processes, and a "
                "checkpoint holds one. If it is a cache, register it with persistent=False."
            )
        share(self(), device)


def share(tensors: Sequence[Tensor], device: torch.device) -> None:
    """Broadcast the first process's values."""
    # Widest first, so that each starts at a multiple of its element's size. Through .data, so
    # that autograd sees no change; an expanded view is constant, and cannot be written to.
    tensors = sorted((t.data for t in tensors if _writable(t)), key=lambda t: -t.element_size())
    sizes = [tensor.nbytes for tensor in tensors]
    if not tensors:
        return
    if dist.get_rank() == 0:
        data = torch.cat([t.reshape(-1).view(torch.uint8).to(device) for t in tensors])
    else:
        data = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    dist.broadcast(data, src=0)
    if dist.get_rank() > 0:
        for tensor, part in zip(tensors, data.split(sizes), strict=True):
            tensor.copy_(part.view(tensor.dtype).view(tensor.shape))


def _writable(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return False
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.numel() > 0 and (tensor.is_contiguous() or all(s or n == 1 for s, n in steps))
