"""Many tensors in one buffer, so that one collective carries them all."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from surefoot import _torch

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
