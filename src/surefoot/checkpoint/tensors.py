"""Logical tensors, the parts of them that this process holds, and their bytes."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.errors import SurefootError

KNOWN_TORCH = torch.__version__.startswith("2.13.")
"""Whether the private parts of torch that only make surefoot faster have been read and tested."""

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass
class Shard:
    """This process's share of a logical tensor.

    Each part starts at an element of the flattened whole. Where several processes hold the same
    parts, all but one are replicas, which load them but do not write them.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[tuple[int, Tensor]]
    replica: bool = False
    frozen: bool = False


def is_distributed(value: Any) -> bool:
    # Importing DTensor takes a second, and none can exist unless something else has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def shard_of(value: Any) -> Shard:
    """A view of a tensor, or of the local rows of a `DTensor`, as a `Shard`."""
    if isinstance(value, Shard):
        return value
    shape = tuple(value.shape)
    if not is_distributed(value):
        return Shard(shape, value.dtype, [(0, value.detach())])
    first, rows, replica = 0, shape[0] if shape else 1, False
    mesh = value.device_mesh
    for axis, placement in enumerate(value.placements):
        if placement.is_replicate():
            replica = replica or mesh.get_local_rank(axis) > 0
        elif placement.is_shard(0):
            each = math.ceil(rows / mesh.size(axis))
            offset = min(rows, each * mesh.get_local_rank(axis))
            first, rows = first + offset, min(each, rows - offset)
        else:
            raise SurefootError(
                f"A distributed tensor placed as {placement} cannot be stored. "
                "Shard tensors along their first dimension, or replicate them."
            )
    local = value.detach().to_local()
    return Shard(shape, value.dtype, [(first * math.prod(shape[1:]), local)], replica)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory is exactly the bytes that a file holds for it."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def plain(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else tensor.cpu().resolve_conj().resolve_neg().contiguous()


class _Memory:
    """A tensor's bytes for NumPy. `Tensor.numpy` would forbid `resize_` on the tensor for good."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor  # keeps the memory alive
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.data_ptr(), False),
        }


def raw(tensor: Tensor) -> memoryview:
    """The bytes of a plain tensor, without a copy."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if flat.is_cpu and flat.data_ptr() and flat.numel():
        return np.asarray(_Memory(flat)).data
    return (flat if flat.numel() else torch.empty(0, dtype=torch.uint8, device="cpu")).numpy().data


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.is_sparse:
        tensor = tensor._values()
    if tensor.element_size() == 1:
        tensor = tensor.float()
    # A sum needs no memory and is non-finite whenever an element is. It can also overflow.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


@dataclass
class Stored:
    """A saved tensor that is read only when, and only as far as, it is needed.

    `fill(start, out)` fills a plain tensor with the elements from `start` on. It is None for a
    tensor saved by its hash alone, which the model in memory has been found to hold already.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Callable[[int, Tensor], None] | None
    device: str = "cpu"

    def fits(self, target: Any) -> bool:
        return (
            isinstance(target, Tensor | Shard)
            and tuple(target.shape) == self.shape
            and target.dtype == self.dtype
        )

    def read(self) -> Tensor:
        """The whole tensor, on the CPU."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(tensor)
        return tensor

    def read_into(self, target: Tensor | Shard) -> None:
        if self.fill is None:
            return
        for start, part in shard_of(target).parts:
            if part.numel() == 0:
                continue
            if is_plain(part) and part.dtype == self.dtype:
                self.fill(start, part)
            else:
                staged = torch.empty(part.shape, dtype=self.dtype, device="cpu")
                self.fill(start, staged)
                part.copy_(staged)


def held(tensor: Tensor) -> Stored:
    """A tensor in memory, to be restored like a saved one."""

    def fill(start: int, out: Tensor) -> None:
        out.copy_(tensor.detach().reshape(-1)[start : start + out.numel()].view(out.shape))

    return Stored(tuple(tensor.shape), tensor.dtype, fill)
