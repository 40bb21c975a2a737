"""An optimizer's state under its parameters' names, so that it outlives any sharding."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefoot.checkpoint.tensors import Stored
from surefoot.checkpoint.tree import materialise

# How an update is computed, not what it is. These stay as the optimizer was built.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")

Names = Mapping[Tensor, str]


def has_torch_layout(value: Any) -> bool:
    """Whether this is an optimizer whose `state_dict` is laid out as torch's own is."""
    if not isinstance(value, Optimizer):
        return False
    inherited = type(value).state_dict is Optimizer.state_dict
    return inherited or {"state", "param_groups"} <= value.state_dict().keys()


def group_names(optimizer: Optimizer, names: Names) -> list[list[str]]:
    """Each group's parameters by name. One that no registered module holds goes by position."""
    return [
        [names.get(parameter, f"#{g}.{p}") for p, parameter in enumerate(group["params"])]
        for g, group in enumerate(optimizer.param_groups)
    ]


def capture(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    packed = optimizer.state_dict()
    groups = []
    by_index: dict[Any, str] = {}
    for group, members in zip(packed["param_groups"], group_names(optimizer, names), strict=True):
        by_index.update(zip(group["params"], members, strict=True))
        groups.append({**group, "params": members})
    state = {by_index.get(index, index): value for index, value in packed["state"].items()}
    return {**packed, "state": state, "param_groups": groups}


def differences(optimizer: Optimizer, saved: Mapping[str, Any], names: Names) -> list[str]:
    live = group_names(optimizer, names)
    old = [group["params"] for group in saved["param_groups"]]
    added = {name for members in old[len(live) :] for name in members}
    if len(old) < len(live) or not added <= set(names.values()):
        return [f"it had {len(old)} parameter groups, now {len(live)}"]
    return [
        f"{name} {'joined' if name in now else 'left'} parameter group {index}"
        for index, (now, before) in enumerate(zip(live, old, strict=False))
        for name in sorted(set(now) ^ set(before))
    ]


def restore(
    optimizer: Optimizer, saved: Mapping[str, Any], names: Names, recast: Collection[Tensor] = ()
) -> None:
    """`recast` are the parameters that were saved with another type, which their state follows."""
    by_name = {name: parameter for parameter, name in names.items()}
    for group in saved["param_groups"][len(optimizer.param_groups) :]:  # added during the run
        optimizer.add_param_group({"params": [by_name[name] for name in group["params"]]})
    # Freed first, so that a rollback never holds two sets of moments.
    optimizer.state.clear()

    unclaimed = dict(saved["state"])
    state: dict[Any, Any] = {}
    parameters: list[Tensor] = []
    groups = []
    members = group_names(optimizer, names)
    for live, old, group in zip(
        optimizer.param_groups, saved["param_groups"], members, strict=True
    ):
        first = len(parameters)
        for parameter, name in zip(live["params"], group, strict=True):
            if name in unclaimed:
                values = unclaimed.pop(name).items()
                state[len(parameters)] = {key: _beside(parameter, key, v) for key, v in values}
            parameters.append(parameter)
        kept = {key: live[key] for key in IMPLEMENTATION if key in live}
        groups.append({**materialise(old), **kept, "params": list(range(first, len(parameters)))})
    rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    optimizer.load_state_dict(
        {**materialise(rest), "state": {**state, **materialise(unclaimed)}, "param_groups": groups}
    )

    # torch casts state to its parameter's type as it loads, which would round the float32
    # moments that some optimizers keep for half-precision weights.
    for index, values in state.items():
        if parameters[index] in recast:
            continue
        loaded = optimizer.state[parameters[index]]
        for key, value in values.items():
            if isinstance(value, Tensor) and key != "step" and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)


def _beside(parameter: Tensor, key: str, value: Any) -> Any:
    """Read state into its parameter's layout: the same device, strides and sharding."""
    if isinstance(value, Stored) and key != "step" and value.shape == tuple(parameter.shape):
        tensor = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
        value.read_into(tensor)
        return tensor
    return materialise(value)
