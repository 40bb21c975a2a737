"""Tensors that live in a temporary file, so that a model need not fit in memory."""

import mmap
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from surefoot.checkpoint.tensors import raw

K = TypeVar("K")

_ALIGNMENT = 64


def paged(makers: Mapping[K, Callable[[], Tensor]], folder: Path) -> dict[K, Tensor]:
    """Make each tensor in turn, and give them all as maps of a nameless file in `folder`.

    They are ordinary tensors to any library's writer, and the system pages them in and out.
    """
    places = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for key, make in makers.items():
            tensor = make()
            places[key] = file.tell(), tensor.to("meta")
            # Not through the map, where a full disk would be a signal and not an error.
            file.write(raw(tensor))
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            del tensor
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)

    def mapped(offset: int, form: Tensor) -> Tensor:
        if not form.numel():
            return torch.empty_like(form, device="cpu")
        flat = torch.frombuffer(memory, dtype=form.dtype, count=form.numel(), offset=offset)
        return flat.view(form.shape)

    return {key: mapped(*place) for key, place in places.items()}
