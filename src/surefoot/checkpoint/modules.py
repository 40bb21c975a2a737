"""A module's state under the bare model's keys, whatever wraps it or its children."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.checkpoint.tensors import Stored
from surefoot.checkpoint.tree import materialise
from surefoot.errors import SurefootError

_WRAPPER_CHILDREN = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def bare_key(module: nn.Module, key: str) -> str:
    """`key` without the levels that wrappers add. A real child named `module` stays."""
    if "module." not in key and "_orig_mod." not in key:
        return key
    kept = []
    owner: nn.Module | None = module
    for part in key.split("."):
        if not (part in _WRAPPER_CHILDREN or (part == "module" and isinstance(owner, _PARALLEL))):
            kept.append(part)
        owner = None if owner is None else owner._modules.get(part)
    return ".".join(kept)


def capture(module: nn.Module) -> dict[str, Any]:
    # keep_vars: the saver reads requires_grad to tell which tensors are frozen.
    state = module.state_dict(keep_vars=True) if _keeps_vars(module) else module.state_dict()
    for key, value in state.items():
        if nn.parameter.is_lazy(value):
            raise SurefootError(
                f"The parameter {key!r} has no shape yet. "
                "Pass one batch through the model before the run starts."
            )
    return {bare_key(module, key): value for key, value in state.items()}


def _keeps_vars(module: nn.Module) -> bool:
    """A module that overrides `state_dict` need not take torch's arguments."""
    arguments = inspect.signature(module.state_dict).parameters.values()
    return any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in arguments)


def by_prefix(module: nn.Module) -> dict[str, nn.Module]:
    """The module and all within it, each by what the bare keys of its own tensors start with."""
    named = module.named_modules(remove_duplicate=False)
    return {bare_key(module, f"{name}.") if name else "": each for name, each in named}


def buffer_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shape of each buffer that is saved."""
    return {
        prefix + name: tuple(buffer.shape)
        for prefix, owner in by_prefix(module).items()
        for name, buffer in owner._buffers.items()
        if buffer is not None and name not in owner._non_persistent_buffers_set
    }


def keys_under(path: str, names: Collection[str]) -> set[str]:
    """Of tensors' full names, the keys of those in the module at `path`."""
    return {name.removeprefix(f"{path}/") for name in names if name.startswith(f"{path}/")}


def differences(
    live: Mapping[str, Any], saved: Mapping[str, Any], reshaped: Collection[str] = ()
) -> list[str]:
    """What keeps saved weights from loading into a model, key by key.

    The `reshaped` buffers are those that training resizes, makes or drops, and always fit.
    """
    live, saved = ({k: v for k, v in each.items() if k not in reshaped} for each in (live, saved))
    found = [f"{key} is new" for key in live if key not in saved]
    found += [f"{key} is gone" for key in saved if key not in live]
    for key, value in live.items():
        old = saved.get(key)
        if isinstance(old, Stored) and hasattr(value, "shape") and tuple(value.shape) != old.shape:
            found.append(f"{key} had shape {list(old.shape)}, now {list(value.shape)}")
    return found


def _fit_buffers(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give the module the buffers that were saved, with their shapes, for `restore` to fill."""
    live = {bare_key(module, key): value for key, value in module.state_dict().items()}
    owners, buffers = by_prefix(module), buffer_shapes(module)
    for key in {**live, **saved}:
        old, name = saved.get(key), str(key).rpartition(".")[2]
        owner = owners.get(str(key).removesuffix(name))
        if owner is None or (key in live and key not in buffers):
            continue
        if key not in saved:
            owner._buffers[name] = None
        elif isinstance(old, Stored) and (key not in live or buffers[key] != old.shape):
            beside = live[key] if key in live else next(module.parameters(), torch.empty(0))
            device = "cpu" if old.device == "cpu" and key not in live else beside.device
            owner._buffers[name] = torch.empty(old.shape, dtype=old.dtype, device=device)


def restore(module: nn.Module, saved: Mapping[str, Any]) -> None:
    _fit_buffers(module, saved)
    state = module.state_dict()
    for key, live in state.items():
        value = saved[bare_key(module, key)]
        if isinstance(value, Stored) and isinstance(live, Tensor):
            value.read_into(live)
        else:
            state[key] = materialise(value)
    # Reading in place needed no second copy of the weights. This call copies tensors onto
    # themselves, which is free, and is for hooks and for state that is not a live tensor.
    module.load_state_dict(state)
