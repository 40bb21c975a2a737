"""The first checkpoint of a branched or imported run, which other settings wrote.

Progress comes from the checkpoint, and settings from the run as it is built now.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from surefoot.checkpoint import modules
from surefoot.checkpoint.importing import binding
from surefoot.checkpoint.importing.grouping import WAY_OUT
from surefoot.checkpoint.state import Entry, State
from surefoot.checkpoint.tree import map_leaves, materialise
from surefoot.checkpoint.weights import copied
from surefoot.errors import SurefootError
from surefoot.run import retuning

log = logging.getLogger("surefoot")

_ABSENT: Any = object()
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


@dataclass(eq=False)
class _Item:
    """One object of the state: live, as it captures itself now, as saved, and as it will be."""

    path: str
    live: Any
    now: Any
    saved: Any
    value: Any = _ABSENT
    children: dict[Any, "_Item"] = field(default_factory=dict)

    @property
    def is_optimizer(self) -> bool:
        return isinstance(self.live, Optimizer)

    @property
    def is_named_schedule(self) -> bool:
        counts = isinstance(self.now, dict) and self.now.keys() == {"count", "total"}
        return counts and hasattr(self.live, "optimizer")

    @property
    def is_scheduler(self) -> bool:
        return isinstance(self.live, LRScheduler) or self.is_named_schedule

    def leaves(self) -> Iterator["_Item"]:
        for child in self.children.values():
            yield from child.leaves()
        if not self.children:
            yield self

    def result(self) -> Any:
        if not self.children:
            return self.value
        values = {key: child.result() for key, child in self.children.items()}
        return values if isinstance(self.live, dict) else type(self.live)(values.values())


def _item(path: str, live: Any, now: Any, saved: Any) -> _Item:
    if isinstance(live, Entry) and live.wraps is not None:
        live = live.wraps  # an engine's entry captures and restores what a plain object would
    item = _Item(path, live, now, saved)
    if item.is_optimizer:
        item.now = {**now, "state": {}}
    if type(live) in (dict, list, tuple) and any(
        any(State({"each": [live]}).find(kind)) for kind in (nn.Module, Optimizer, LRScheduler)
    ):
        old = dict(enumerate(saved)) if isinstance(saved, list | tuple) else saved
        for key, child in live.items() if isinstance(live, dict) else enumerate(live):
            part = old.get(key, _ABSENT) if isinstance(old, dict) else _ABSENT
            item.children[key] = _item(f"{path}/{key}", child, now[key], part)
    return item


class Origin:
    """Restores that checkpoint, at the start and again at any rollback, with the same result."""

    def __init__(
        self, state: State, origin: Mapping[str, Any], settings: Mapping[str, Any], *, speaks: bool
    ) -> None:
        self._state, self._origin, self._settings, self._speaks = state, origin, settings, speaks
        self._before = origin.get("settings") or {}
        self._imported = origin["kind"] == "import"
        self._built: dict[str, Any] = {}
        self._pairs: dict[str, str] | None = None
        self._bound: dict[str, tuple[str, Any]] = {}

    def restore(self, saved: dict[str, Any]) -> None:
        captured = self._state.capture()
        entries = {
            name: _item(name, live, captured[name], saved.get(name, _ABSENT))
            for name, live in self._state.entries.items()
        }
        items = [leaf for entry in entries.values() for leaf in entry.leaves()]
        optimizers = [item for item in items if item.is_optimizer]
        schedulers = {each.path: _schedulers_of(each, items) for each in optimizers}
        if self._imported:
            self._bind(saved, items, optimizers, schedulers)

        counts: dict[str, int] = {}
        for optimizer in optimizers:
            counts |= self._carry(optimizer, schedulers[optimizer.path], len(optimizers) == 1)
        for item in items:
            if item.value is _ABSENT:
                item.value = self._other(item)
        self._state.restore({name: entry.result() for name, entry in entries.items()})
        retuning.replay({item.path: item.live for item in items if item.path in counts}, counts)
        for optimizer in optimizers:
            self._tell_rate(optimizer, schedulers[optimizer.path])
        self._speaks = False

    def _warn(self, message: str, *values: object) -> None:
        if self._speaks:
            log.warning(message, *values)

    def _as_built(self, item: _Item) -> Any:
        """By a rollback, training has changed the live object, so the first sight of it is kept."""
        if item.path not in self._built:
            self._built[item.path] = map_leaves(item.now, copied)
        return map_leaves(self._built[item.path], lambda leaf: leaf)

    def _bind(
        self,
        saved: dict[str, Any],
        items: list[_Item],
        optimizers: list[_Item],
        schedulers: Mapping[str, list[_Item]],
    ) -> None:
        """Give each live object its part of an imported checkpoint, in surefoot's own form."""
        models = [item for item in items if item.path == "model"] or [
            item for item in items if isinstance(item.live, nn.Module)
        ]
        if len(models) != 1 or not isinstance(models[0].live, nn.Module):
            raise SurefootError(
                'An imported checkpoint holds one model. Register it as state={"model": ...}.'
            )
        model, weights, old = models[0], saved["model"], saved[binding.ENTRY]
        if self._pairs is None:
            self._pairs = pairs = binding.pair_weights(model.now, weights)
            lives = {o.path: [g["params"] for g in o.now["param_groups"]] for o in optimizers}
            in_model_order = (pairs[key] for key in model.now if key in pairs)
            order = weights if self._origin["ordered"] else in_model_order
            names = self._state.parameter_names()
            found = binding.parameters(model.live, model.now, pairs, order, names)
            if lives:
                self._bound = binding.bind(
                    old["optimizers"], lives, found, self._origin["groupings"]
                )
            elif old["optimizers"]:
                self._warn("The old optimizer's state is not used: this run has no optimizer.")
        model.saved = binding.weights(model.now, weights, self._pairs)
        for optimizer in optimizers:
            role, positions = self._bound.get(optimizer.path, ("", None))
            if positions is not None:
                optimizer.saved = binding.optimizer(old["optimizers"][role], positions)
            for scheduler in schedulers[optimizer.path]:
                scheduler.saved = old["schedulers"].get(role, _ABSENT)

    # Optimizers and their schedules

    def _carry(self, optimizer: _Item, schedulers: list[_Item], alone: bool) -> dict[str, int]:
        """Decide their values. Returns how far to step the schedulers that are to be replayed."""
        built, saved = self._as_built(optimizer), optimizer.saved
        if not (isinstance(saved, dict) and "param_groups" in saved):
            self._warn("%s starts afresh: the checkpoint has no state for it.", optimizer.path)
            saved = {"state": {}, "param_groups": []}
        olds = materialise(saved["param_groups"])
        before = self._before.get(optimizer.path) or {}
        settings = before.get("groups") or [retuning.as_set(group) for group in olds]
        unchanged = bool(before) and before == self._settings.get(optimizer.path)
        driving = [s for s in schedulers if not isinstance(s.live, ReduceLROnPlateau)]
        replayed = [s for s in driving if not s.is_named_schedule]
        if unchanged and all(map(self._is_unchanged, replayed)):
            replayed = []

        groups = []
        plateau = len(driving) < len(schedulers)
        for group in materialise(built["param_groups"]):
            index = retuning.counterpart(group, olds[: len(settings)])
            if index is not None and self._imported:
                self._compare(optimizer.path, group, settings[index], plateau)
                if plateau:  # the old base rate is not in the file, only the one that it reached
                    group["lr"] = olds[index].get("lr", group["lr"])
            if index is not None and not replayed:
                group = retuning.merged(group, olds[index], settings[index], plateau=plateau)
            groups.append(group)
        held = {name for group in groups for name in group["params"]}
        groups += [old for old in olds[len(settings) :] if held.isdisjoint(old["params"])]
        state = self._moments(optimizer, saved["state"], groups, before.get("name"))
        optimizer.value = {**built, **(saved if unchanged else {})}
        optimizer.value |= {"state": state, "param_groups": groups}

        steps = self._origin["step"] if alone else _updates(saved)
        was_scheduled = any("initial_lr" in group for group in olds)
        counts = {}
        for each in schedulers:
            count, each.value = retuning.position(each.saved), self._as_built(each)
            if each.is_named_schedule:
                # An old scheduler may have counted epochs, and a named one counts steps.
                own = count is not None and not (self._imported and steps)
                each.value["count"] = count if own else steps
            elif each in replayed:
                counts[each.path] = (steps if was_scheduled else 0) if count is None else count
            elif each in driving:
                each.value = each.saved
            elif isinstance(each.saved, dict) and each.saved.get("mode") == each.value["mode"]:
                each.value |= {
                    key: each.saved[key] for key in _PLATEAU_PROGRESS if key in each.saved
                }
        return counts

    def _is_unchanged(self, scheduler: _Item) -> bool:
        same = self._before.get(scheduler.path) == self._settings.get(scheduler.path)
        return same and not retuning.has_functions(scheduler.live)

    def _compare(self, path: str, group: Any, old: Any, plateau: bool) -> None:
        for key, value in retuning.as_set(group).items():
            if old.get(key, value) != value and not (plateau and key == "lr"):
                self._warn(
                    "The old optimizer had %s=%r, and %s has %r, which is what counts.",
                    *(key, old[key], path, value),
                )

    def _moments(self, optimizer: _Item, saved: Any, groups: list[Any], kind: str | None) -> Any:
        """The saved state of the parameters that the optimizer holds, if it is of use to it."""
        same_kind = kind in (None, self._settings.get(optimizer.path, {}).get("name", kind))
        shapes = {name: p.shape for p, name in self._state.parameter_names().items()}
        state = {name: value for name, value in saved.items() if not isinstance(value, dict)}
        for group in groups:
            needs = [retuning.state_keys(optimizer.live, group, matrix) for matrix in (False, True)]
            for name in filter(saved.get, group["params"]):
                needed, values = needs[len(shapes.get(name, ())) > 1], saved[name]
                if needed is None:
                    usable = same_kind
                else:
                    # Another optimizer's state is of use only if it means the same.
                    usable = needed <= values.keys() and (
                        bool(needed) or (same_kind and not self._imported)
                    )
                if usable:
                    state[name] = values
                elif self._imported:
                    raise SurefootError(
                        f"The old optimizer kept {', '.join(sorted(values))} for each parameter, "
                        f"and {optimizer.path} keeps {', '.join(sorted(needed or ())) or 'nothing'}"
                        f". Build the optimizer that the old script had, {WAY_OUT}."
                    )
                else:
                    self._warn("%s starts afresh: it keeps other state now.", optimizer.path)
                    return {}
        return state

    def _tell_rate(self, optimizer: _Item, schedulers: list[_Item]) -> None:
        if not (self._imported and optimizer.saved is not _ABSENT and schedulers):
            return
        for each in schedulers:
            if each.is_named_schedule:
                each.live.apply()
        olds = materialise(optimizer.saved["param_groups"])
        index = retuning.counterpart(optimizer.value["param_groups"][0], olds)
        old, new = olds[index or 0].get("lr"), schedulers[0].live.optimizer.param_groups[0]["lr"]
        if old is not None and not math.isclose(old, new, rel_tol=1e-6):
            self._warn(
                "This schedule is not the old one: the rate goes from %.3g to %.3g.", old, new
            )

    # Everything else

    def _other(self, item: _Item) -> Any:
        path, saved = item.path, item.saved
        if path == "_judge":  # best scores and patience start anew
            return self._as_built(item)
        if saved is _ABSENT:
            if not path.startswith("_"):
                self._warn("%s starts afresh: the checkpoint has no state for it.", path)
            return self._as_built(item)
        if path == "_guard":  # what it learnt was about the parent's next steps
            return {**saved, "condemned": {}, "streak": 0, "recent": {}}
        problems = item.live.differences(saved) if isinstance(item.live, Entry) else []
        if isinstance(item.live, nn.Module):
            problems = modules.differences(item.now, saved if isinstance(saved, dict) else {})
        if problems:
            raise binding.misfit([f"{path}: {problem}" for problem in problems])
        if isinstance(getattr(item.live, "optimizer", None), Optimizer):
            self._warn(
                "%s is not a torch scheduler, so it is restored as it was saved, with any rates "
                "that it holds. To change those, register it under another name.",
                path,
            )
        return saved


def _schedulers_of(optimizer: _Item, items: list[_Item]) -> list[_Item]:
    return [item for item in items if item.is_scheduler and item.live.optimizer is optimizer.live]


def _updates(saved: Mapping[str, Any]) -> int:
    counts = (each.get("step", 0) for each in saved["state"].values() if isinstance(each, dict))
    return int(max(materialise(list(counts)), default=0))
