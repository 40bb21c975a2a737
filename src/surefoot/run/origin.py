"""The first checkpoint of a branched or imported run, which other settings wrote."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from surefoot.checkpoint.state import State
from surefoot.data import Cursor
from surefoot.errors import SurefootError
from surefoot.run.settings import differences

log = logging.getLogger("surefoot")


def restore(
    state: State, saved: dict[str, Any], origin: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    """Restore what fits. Where this run's settings differ from the origin's, this run's win."""
    before = origin.get("settings") or {}
    usable = {}
    for name, live in state.entries.items():
        problems = state.differences(name, saved[name]) if name in saved else ["it was not saved"]
        if _kind(before.get(name)) not in (None, _kind(settings.get(name))):
            problems.append(f"it was a {_kind(before[name])}")
        if not problems:
            usable[name] = saved[name]
        elif name in saved and isinstance(live, nn.Module):
            raise SurefootError(
                "The model does not fit the checkpoint that this run starts from: "
                f"{'; '.join(problems[:5])}. To take only the weights that match, call "
                "surefoot.load_matching and train in a new folder."
            )
        elif not name.startswith("_"):
            log.warning("%s starts afresh: %s.", name, problems[0])

    built = {path: [dict(g) for g in item.param_groups] for path, item in state.find(Optimizer)}
    fields = {path: dict(vars(item)) for path, item in state.find(LRScheduler)}
    state.restore(usable)
    for path, optimizer in state.find(Optimizer):
        if path.partition("/")[0] in usable and path in before:
            _retune(optimizer, built[path], before[path]["groups"], settings[path]["groups"])
    for path, scheduler in state.find(LRScheduler):
        if path in before:
            changed = {
                key for key, value in settings[path].items() if before[path].get(key) != value
            }
            vars(scheduler).update({k: v for k, v in fields[path].items() if k in changed})
        _follow_rates(scheduler, fields[path])


def _kind(described: Any) -> str | None:
    return described.get("name") if isinstance(described, dict) else None


def _retune(optimizer: Optimizer, built: list[Any], before: list[Any], now: list[Any]) -> None:
    for group, as_built, old, new in zip(optimizer.param_groups, built, before, now, strict=False):
        for key in new:
            if new[key] == old.get(key):
                continue
            if key == "lr" and old.get("lr"):
                group["lr"] = group["lr"] * (new["lr"] / old["lr"])  # keeps the schedule's place
                if "initial_lr" in group:
                    group["initial_lr"] = new["lr"]
            else:
                group[key] = as_built[key]


def _follow_rates(scheduler: LRScheduler, as_built: Mapping[str, Any]) -> None:
    groups = scheduler.optimizer.param_groups
    for group, rate in zip(groups, as_built.get("base_lrs", ()), strict=False):
        group["initial_lr"] = rate
    if all("initial_lr" in group for group in groups):
        for each in (scheduler, *getattr(scheduler, "_schedulers", ())):
            if hasattr(each, "base_lrs"):
                each.base_lrs = [group["initial_lr"] for group in groups]
    scheduler._last_lr = [group["lr"] for group in groups]


def place(cursor: Cursor, origin: Mapping[str, Any], data: Mapping[str, Any]) -> Cursor:
    """Where to go on in the data. Another batch size keeps the place; other data cannot."""
    before = (origin.get("settings") or {}).get("data")
    if before is None or cursor == Cursor(cursor.epoch):
        return cursor
    free = () if data.get("stream") else ("batch_size", "drop_last")
    changes = list(
        differences(*({k: v for k, v in d.items() if k not in free} for d in (before, data)))
    )
    if not changes:
        return cursor
    log.warning("Epoch %d starts again, as %s.", cursor.epoch + 1, changes[0])
    return replace(cursor, batch=0, sample=0, stream=None)
