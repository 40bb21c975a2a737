"""How gradients are sent."""

import math
from typing import Any

import numpy as np
import torch
from hivemind.compression import Float16Compression, NoCompression, Uniform8BitQuantization
from torch import Tensor

_LEVELS = 127
_SMALLEST = 1e-5
"""As a share of a message's largest number. Anything below it is sent as zero."""


class EightBits(Uniform8BitQuantization):
    """hivemind's 8-bit format, a table and an index for each number, with levels on a log scale.

    A message holds many layers' gradients, whose sizes differ by orders of magnitude. Evenly
    spaced levels lose the small ones, which Adam then scales up.
    """

    def quantize(self, tensor: Tensor, allow_inplace: bool = False) -> tuple[Any, Any]:
        sizes = tensor.float().abs()
        largest, step = sizes.max().clamp(min=1e-30), -math.log(_SMALLEST) / (_LEVELS - 1)
        levels = (_LEVELS + (sizes / largest).log() / step).round().nan_to_num(0).clamp(0, _LEVELS)
        indices = _LEVELS + torch.where(tensor < 0, -levels, levels)
        signed = torch.arange(-_LEVELS, _LEVELS + 1)
        table = signed.sign() * largest * ((signed.abs() - _LEVELS) * step).exp()
        return indices.byte().numpy(), table.float().numpy()


def _extract(_: Any, message: Any) -> Tensor:
    count = int.from_bytes(message.buffer[:8], "little")
    table = np.frombuffer(message.buffer, np.float32, count, offset=8)
    indices = np.frombuffer(message.buffer, np.uint8, offset=8 + table.nbytes)
    return torch.from_numpy(table[indices]).reshape(tuple(message.size))


# hivemind's own raises under NumPy 2.4, and each peer then steps with its own gradient, in silence.
Uniform8BitQuantization.extract = _extract

COMPRESSIONS = {None: NoCompression, "fp16": Float16Compression, "8bit": EightBits}
