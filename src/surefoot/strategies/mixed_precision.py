"""Gathering FSDP's weights in bf16. The shards, the gradients' sum and the moments stay in fp32."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from surefoot import _torch

# Autocast leaves these layers alone, and their kernels refuse bf16 weights beside fp32 values.
_NEED_FP32 = (_torch.RunningNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)


def gathering_policy(model: nn.Module, precision: str) -> MixedPrecisionPolicy:
    """Without this, autocast would keep a bf16 copy of every block until the backward pass."""
    if precision != "bf16" or any(p.dtype == torch.float64 for p in model.parameters()):
        return MixedPrecisionPolicy()
    for module in model.modules():
        if isinstance(module, _NEED_FP32):
            module.register_forward_pre_hook(_widen)
            module.register_forward_hook(_put_back, always_call=True)
    return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def _widen(module: nn.Module, *_: Any) -> None:
    # An ordinary attribute hides the parameter of the same name, and leaves FSDP's own in place.
    vars(module).update({name: p.float() for name, p in module.named_parameters(recurse=False)})


def _put_back(module: nn.Module, *_: Any) -> None:
    for name, _parameter in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
