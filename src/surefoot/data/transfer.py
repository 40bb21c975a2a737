"""Packing a worker's answer for its pipe."""

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

_INLINE_BYTES = 256 * 1024
"""Sharing a tensor takes a socket handshake, which costs more than copying this many bytes."""


def pack(value: Any) -> bytes:
    """A pickle that holds small tensors itself, and refers to large ones in shared memory."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is torch.Tensor
            and value.is_cpu
            and value.layout is torch.strided
            and not (value.is_nested or value.is_quantized or value.requires_grad)
            and not (value.is_conj() or value.is_neg())
            and value.is_contiguous()
            and 0 < value.nbytes <= _INLINE_BYTES
        ):
            content = value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
            return _rebuild, (bytearray(content.data), value.dtype, tuple(value.shape))
        return NotImplemented


def _rebuild(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The clone has torch's alignment, on which the bits of a matrix product can depend.
    return torch.frombuffer(content, dtype=dtype).view(shape).clone()
