"""A module's state under the bare model's keys, whatever wraps it or its children."""

from collections.abc import Mapping
from typing import Any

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
    state = module.state_dict(keep_vars=True)
    for key, value in state.items():
        if nn.parameter.is_lazy(value):
            raise SurefootError(
                f"The parameter {key!r} has no shape yet. "
                "Pass one batch through the model before the run starts."
            )
    return {bare_key(module, key): value for key, value in state.items()}


def differences(live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """What keeps saved weights from loading into a model, key by key."""
    found = [f"{key} is new" for key in live if key not in saved]
    found += [f"{key} is gone" for key in saved if key not in live]
    for key, value in live.items():
        old = saved.get(key)
        if isinstance(old, Stored) and hasattr(value, "shape") and tuple(value.shape) != old.shape:
            found.append(f"{key} had shape {list(old.shape)}, now {list(value.shape)}")
    return found


def restore(module: nn.Module, saved: Mapping[str, Any]) -> None:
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
