"""`loss.backward()` and `optimizer.step()`, without the Python around them where it does nothing.

On a small model that Python takes about 8% of a step. The kernels, and so the bits, are the same.
Whatever could tell the difference gets torch's usual path: hooks, a profiler, a tensor subclass,
a function mode, a patched method, or a release of torch whose insides have not been read.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph, profiler
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary

from surefoot.checkpoint.tensors import KNOWN_TORCH

_optimizers: Any = sys.modules[Optimizer.__module__]
_HOOK_CALLER = Optimizer.profile_hook_step(print).__code__ if KNOWN_TORCH else None


def backward(loss: Tensor) -> None:
    """`loss` has one element, and requires a gradient."""
    if (
        KNOWN_TORCH
        and not has_torch_function_unary(loss)  # type: ignore[no-untyped-call]
        and loss.dtype.is_floating_point
        and getattr(loss.backward, "__globals__", None) is vars(torch._tensor)
        and getattr(torch.autograd.backward, "__globals__", None) is vars(torch.autograd)
    ):
        graph._engine_run_backward(
            (loss,),
            (torch.ones_like(loss),),
            False,  # keep the graph
            False,  # make a graph of this pass
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )
    else:
        loss.backward()


def step(optimizer: Optimizer) -> None:
    method: Any = optimizer.step
    if (
        KNOWN_TORCH
        and getattr(method, "__code__", None) is _HOOK_CALLER
        and getattr(method, "__self__", None) is optimizer
        and not optimizer._optimizer_step_pre_hooks
        and not optimizer._optimizer_step_post_hooks
        and not _optimizers._global_optimizer_pre_hooks
        and not _optimizers._global_optimizer_post_hooks
        and not profiler._is_profiler_enabled
    ):
        method.__wrapped__(optimizer)
    else:
        method()
