"""Carrying an optimizer and its schedule over to settings other than those that saved them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from surefoot import _torch
from surefoot.checkpoint.optimizers import IMPLEMENTATION
from surefoot.errors import SurefootError

Group = dict[str, Any]

_NOT_SETTINGS = {"params", "param_names", "initial_lr", *IMPLEMENTATION}


def as_set(group: Mapping[str, Any]) -> Group:
    """A group's settings in the form that run.json has, with the rate before any schedule."""
    based = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    return {key: _plain(value) for key, value in based.items() if key not in _NOT_SETTINGS}


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def counterpart(group: Group, olds: Sequence[Group]) -> int | None:
    """The old group that held most of this one's parameters. A new weight decay can regroup."""
    names = set(group["params"])
    shared = [len(names.intersection(old["params"])) for old in olds]
    return shared.index(max(shared)) if any(shared) else None


def merged(built: Group, old: Group, before: Group, *, plateau: bool) -> Group:
    """A setting that is unchanged keeps the value that training gave it. A changed one wins."""
    now = as_set(built)
    grown = {k: v for k, v in old.items() if k not in before and k not in _NOT_SETTINGS}
    group = {**grown, **built, **{k: old[k] for k in now if k in old and before.get(k) == now[k]}}
    if ("initial_lr" in old) != ("initial_lr" in built):
        group["lr"] = built["lr"]  # the schedule is new, or gone
    elif plateau and before.get("lr") not in (None, 0, now["lr"]):
        group["lr"] = old["lr"] * (now["lr"] / before["lr"])  # it keeps its reductions
    return group


def state_keys(optimizer: Any, group: Group, matrix: bool) -> set[str] | None:
    """What one of torch's optimizers keeps for a parameter, found by a step on a dummy."""
    if not isinstance(optimizer, Optimizer) or type(optimizer).__module__.split(".")[0] != "torch":
        return None
    dummy = torch.ones((2, 2) if matrix else (2,), device="cpu", requires_grad=True)
    dummy.grad = torch.ones_like(dummy)
    settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
    try:
        probe = type(optimizer)([{**settings, "lr": 1e-3, "params": [dummy]}])  # type: ignore[call-arg]
        probe.step()  # type: ignore[call-overload]
    except (RuntimeError, TypeError, ValueError):
        return None  # it needs a closure, or another kind of parameter
    return set(probe.state[dummy])


def position(saved: Any) -> int | None:
    """How often a saved scheduler was stepped. A plateau counts evaluations, so it has none."""
    match saved:
        case {"num_bad_epochs": _}:
            return None
        case {"last_epoch": int(count)} | {"count": int(count)}:
            return max(count, 0)
        case {_torch.INNER_SCHEDULERS: [first, *_]}:
            return position(first)
    return None


def has_functions(scheduler: Any) -> bool:
    """Whether part of a schedule is code, whose change no record would show."""
    inner = getattr(scheduler, _torch.INNER_SCHEDULERS, ())
    custom = type(scheduler).__module__.split(".")[0] != "torch"
    return custom or hasattr(scheduler, "lr_lambdas") or any(map(has_functions, inner))


def replay(schedulers: Mapping[str, Any], counts: Mapping[str, int]) -> None:
    """Step schedulers from their start, so that the rates are those of a straight run."""
    left = {
        path: counts[path] - (position(each.state_dict()) or 0) for path, each in schedulers.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch expects optimizer steps in between
        for done in range(max(left.values(), default=0)):
            for path, scheduler in schedulers.items():
                try:
                    if done < left[path]:
                        scheduler.step()
                except ValueError as error:
                    raise SurefootError(
                        f"{path} cannot go on from its step {counts[path]}: {error}. "
                        "Give it the length of the whole run, from step 0."
                    ) from error
