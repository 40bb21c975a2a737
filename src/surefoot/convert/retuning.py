"""Carrying an optimizer and its schedule over to settings other than those that saved them."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from surefoot import _torch
from surefoot.convert.importing.grouping import WAY_OUT
from surefoot.errors import SurefootError
from surefoot.state.kinds import Entry, walk
from surefoot.state.optimizers import IMPLEMENTATION
from surefoot.state.tree import materialise

ABSENT: Any = object()
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
Group = dict[str, Any]

_NOT_SETTINGS = {"params", "param_names", "initial_lr", *IMPLEMENTATION}


@dataclass(eq=False)
class Item:
    """One object: live, as it captures itself now, as it was saved, and as it is to be restored."""

    path: str
    live: Any
    now: Any
    saved: Any
    value: Any = ABSENT
    children: dict[Any, "Item"] = field(default_factory=dict)

    @classmethod
    def of(cls, path: str, live: Any, now: Any, saved: Any) -> "Item":
        """Containers are opened if they hold modules, optimizers or schedulers."""
        if isinstance(live, Entry) and live.wraps is not None:
            live = live.wraps  # an engine's entry captures and restores what a plain object would
        item = cls(path, live, {**now, "state": {}} if isinstance(live, Optimizer) else now, saved)
        if isinstance(live, dict | list | tuple) and any(
            isinstance(each, nn.Module | Optimizer | LRScheduler) for _, each in walk({path: live})
        ):
            old = dict(enumerate(saved)) if isinstance(saved, list | tuple) else saved
            for key, child in live.items() if isinstance(live, dict) else enumerate(live):
                part = old.get(key, ABSENT) if isinstance(old, dict) else ABSENT
                item.children[key] = cls.of(f"{path}/{key}", child, now[key], part)
        return item

    @property
    def is_named_schedule(self) -> bool:
        """The Trainer's own kind, whose rate follows from a count."""
        counts = isinstance(self.now, dict) and self.now.keys() == {"count", "total"}
        return counts and hasattr(self.live, "optimizer")

    @property
    def is_plateau(self) -> bool:
        return isinstance(self.live, ReduceLROnPlateau)

    def drives(self, optimizer: "Item") -> bool:
        schedules = isinstance(self.live, LRScheduler) or self.is_named_schedule
        return schedules and self.live.optimizer is optimizer.live

    def leaves(self) -> Iterator["Item"]:
        for child in self.children.values():
            yield from child.leaves()
        if not self.children:
            yield self

    def result(self) -> Any:
        if not self.children:
            return self.value
        values = {key: child.result() for key, child in self.children.items()}
        return values if isinstance(self.live, dict) else type(self.live)(values.values())


class OptimizerWarmStart:
    """Call `decide`, restore the items' values, then call `finish`.

    Each item's value starts out as the run built it. `before` and `settings` are the origin's
    settings and this run's; an import has no `before`.
    """

    def __init__(
        self,
        optimizer: Item,
        schedulers: list[Item],
        before: Mapping[str, Any] | None,
        settings: Mapping[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self._optimizer, self._schedulers, self._warn = optimizer, schedulers, warn
        self._imported, self._before, self._settings = before is None, before or {}, settings
        self._saved = optimizer.saved
        if not (isinstance(self._saved, dict) and "param_groups" in self._saved):
            warn(f"{optimizer.path} starts afresh: the checkpoint has no state for it.")
            self._saved = {"state": {}, "param_groups": []}
        self._olds: list[Group] = materialise(self._saved["param_groups"])
        self._counts: dict[str, int] = {}
        # A torch scheduler's state holds its settings and builds on the last rate. So it is
        # restored only if nothing has changed, and otherwise stepped again from its start.
        stepped = [each for each in schedulers if not (each.is_plateau or each.is_named_schedule)]
        exact = all(map(self._is_unchanged, (optimizer, *stepped)))
        functions = any(has_functions(each.live) for each in stepped)
        self._replayed = [] if exact and not functions else stepped

    def _is_unchanged(self, item: Item) -> bool:
        return self._before.get(item.path, ABSENT) == self._settings.get(item.path)

    def decide(self, steps: int | None, dimensions: Mapping[str, int]) -> None:
        """`steps` is how many this optimizer has taken, if the run's own count tells."""
        optimizer, groups = self._optimizer, self._groups()
        kept = self._saved if self._is_unchanged(optimizer) else {}
        state = self._moments(groups, dimensions)
        optimizer.value = {**optimizer.value, **kept, "state": state, "param_groups": groups}
        for scheduler in self._schedulers:
            self._position(scheduler, self._updates() if steps is None else steps)

    def _groups(self) -> list[Group]:
        recorded = self._before.get(self._optimizer.path, {}).get("groups")
        settings = recorded or [as_set(group) for group in self._olds]
        plateau = any(each.is_plateau for each in self._schedulers)
        groups = []
        for built in materialise(self._optimizer.value["param_groups"]):
            index = counterpart(built, self._olds[: len(settings)])
            if index is None:
                groups.append(built)
                continue
            if self._imported:
                if plateau:  # the file has only the rate that it reached, not the first one
                    built["lr"] = self._olds[index].get("lr", built["lr"])
                self._compare(built, settings[index])
            group = merged(built, self._olds[index], settings[index], plateau=plateau)
            groups.append({**group, "lr": built["lr"]} if self._replayed else group)
        held = {name for group in groups for name in group["params"]}
        added = self._olds[len(settings) :]  # by add_param_group, while the parent ran
        return groups + [group for group in added if held.isdisjoint(group["params"])]

    def _compare(self, built: Group, old: Group) -> None:
        for key, value in as_set(built).items():
            # Momentum that a schedule cycles is not a setting.
            cycled = "max_momentum" in built and key in ("betas", "momentum")
            if old.get(key, value) != value and not cycled:
                self._warn(
                    f"The old optimizer had {key}={old[key]!r}, and {self._optimizer.path} has "
                    f"{value!r}, which is what counts."
                )

    def _moments(self, groups: list[Group], dimensions: Mapping[str, int]) -> dict[str, Any]:
        """The saved state of the parameters that the optimizer holds, if it is of use to it."""
        path, saved = self._optimizer.path, self._saved["state"]
        kind = self._before.get(path, {}).get("name")
        same_kind = kind == type(self._optimizer.live).__name__
        state = {name: value for name, value in saved.items() if not isinstance(value, dict)}
        for group in groups:
            needs = [state_keys(self._optimizer.live, group, m) for m in (False, True)]
            for name in filter(saved.get, group["params"]):
                needed, found = needs[dimensions.get(name, 0) > 1], saved[name].keys()
                if needed is None:
                    usable = same_kind or self._imported
                else:
                    usable = needed <= found and (same_kind or bool(needed))
                if usable:
                    state[name] = saved[name]
                elif self._imported:
                    raise SurefootError(
                        f"The old optimizer kept {', '.join(sorted(found))} for each parameter, "
                        f"and {path} keeps {', '.join(sorted(needed or ())) or 'nothing'}. "
                        f"Build the optimizer that the old script had, {WAY_OUT}."
                    )
                else:
                    self._warn(f"{path} starts afresh: it keeps other state now.")
                    return {}
        return state

    def _updates(self) -> int:
        states = (each for each in self._saved["state"].values() if isinstance(each, dict))
        return int(max(materialise([each.get("step", 0) for each in states]), default=0))

    def _position(self, scheduler: Item, steps: int) -> None:
        saved, count = scheduler.saved, position(scheduler.saved)
        if scheduler.is_named_schedule:
            # An old scheduler may have counted epochs, and a named one counts steps.
            trusted = count is not None and not (self._imported and steps)
            scheduler.value["count"] = count if trusted else steps
        elif scheduler.is_plateau:
            if isinstance(saved, dict) and saved.get("mode") == scheduler.value["mode"]:
                scheduler.value |= {key: saved[key] for key in _PLATEAU_PROGRESS if key in saved}
        elif scheduler not in self._replayed:
            scheduler.value = saved
        elif count is not None:
            self._counts[scheduler.path] = count
        elif any("initial_lr" in group for group in self._olds):  # one ran, and was not saved
            self._counts[scheduler.path] = steps
        elif steps:
            self._warn(f"{scheduler.path} starts at its beginning: the checkpoint has none.")

    def finish(self) -> None:
        live = {each.path: each.live for each in self._schedulers if each.path in self._counts}
        replay(live, self._counts)
        if not self._olds:
            return
        for each in self._schedulers:
            if each.is_named_schedule:
                each.live.apply()
        index = counterpart(self._optimizer.value["param_groups"][0], self._olds)
        old, new = self._olds[index or 0].get("lr"), self._optimizer.live.param_groups[0].get("lr")
        if old is not None and new is not None and not math.isclose(old, new, rel_tol=1e-6):
            self._warn(f"With this run's settings, the rate goes from {old:.3g} to {new:.3g}.")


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
