"""A gradient that is `Partial` on its mesh, stored as each process's own term of the sum.

A replicated parameter has one under sequence parallelism, until the update reduces it.
"""

from typing import Any

from torch import Tensor

from surefoot.checkpoint.tensors import is_distributed
from surefoot.errors import SurefootError


def capture(grad: Any) -> Any:
    """Any other gradient stays as it is."""
    if not (is_distributed(grad) and any(each.is_partial() for each in grad.placements)):
        return grad
    axes = [getattr(each, "reduce_op", None) for each in grad.placements]
    return {"summand": grad.to_local(), "reductions": axes}


def restore(name: str, parameter: Any, saved: dict[str, Any]) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial  # which takes a second

    summand, axes = saved["summand"], saved["reductions"]
    same_mesh = is_distributed(parameter) and len(parameter.placements) == len(axes)
    if not same_mesh or tuple(parameter.to_local().shape) != summand.shape:
        raise SurefootError(
            f"The checkpoint holds a gradient of {name} that was still to be summed over its mesh. "
            "Resume it on the layout that saved it, and change the layout at a later save."
        )
    placed = [
        Partial(op) if op else each for op, each in zip(axes, parameter.placements, strict=True)
    ]
    local, mesh = summand.read().to(parameter.device), parameter.device_mesh
    return DTensor.from_local(local, mesh, placed, shape=parameter.shape, stride=parameter.stride())
