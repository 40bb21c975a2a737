"""What one optimizer and its schedulers take from a run's first checkpoint."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from surefoot.checkpoint.importing.grouping import WAY_OUT
from surefoot.checkpoint.tree import materialise
from surefoot.checkpoint.warm_start import retuning
from surefoot.checkpoint.warm_start.items import ABSENT, Item
from surefoot.checkpoint.warm_start.retuning import Group
from surefoot.errors import SurefootError

_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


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
        functions = any(retuning.has_functions(each.live) for each in stepped)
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
        settings = recorded or [retuning.as_set(group) for group in self._olds]
        plateau = any(each.is_plateau for each in self._schedulers)
        groups = []
        for built in materialise(self._optimizer.value["param_groups"]):
            index = retuning.counterpart(built, self._olds[: len(settings)])
            if index is None:
                groups.append(built)
                continue
            if self._imported:
                if plateau:  # the file has only the rate that it reached, not the first one
                    built["lr"] = self._olds[index].get("lr", built["lr"])
                self._compare(built, settings[index])
            group = retuning.merged(built, self._olds[index], settings[index], plateau=plateau)
            groups.append({**group, "lr": built["lr"]} if self._replayed else group)
        held = {name for group in groups for name in group["params"]}
        added = self._olds[len(settings) :]  # by add_param_group, while the parent ran
        return groups + [group for group in added if held.isdisjoint(group["params"])]

    def _compare(self, built: Group, old: Group) -> None:
        for key, value in retuning.as_set(built).items():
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
            needs = [retuning.state_keys(self._optimizer.live, group, m) for m in (False, True)]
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
        saved, count = scheduler.saved, retuning.position(scheduler.saved)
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
        retuning.replay(live, self._counts)
        if not self._olds:
            return
        for each in self._schedulers:
            if each.is_named_schedule:
                each.live.apply()
        index = retuning.counterpart(self._optimizer.value["param_groups"][0], self._olds)
        old, new = self._olds[index or 0].get("lr"), self._optimizer.live.param_groups[0].get("lr")
        if old is not None and new is not None and not math.isclose(old, new, rel_tol=1e-6):
            self._warn(f"With this run's settings, the rate goes from {old:.3g} to {new:.3g}.")
