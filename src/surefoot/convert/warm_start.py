"""Loading the first checkpoint of a branched or imported run, which other settings wrote.

Progress comes from the checkpoint, and settings from the run as it is built now.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from surefoot.convert.importing import binding
from surefoot.convert.retuning import ABSENT, Item, OptimizerWarmStart
from surefoot.convert.weights import copied
from surefoot.errors import SurefootError
from surefoot.findings import Finding, Kind
from surefoot.folder.records import RunInfo
from surefoot.state import modules
from surefoot.state.state import EXTRAS, Entry, State
from surefoot.state.tree import map_leaves


class WarmStart:
    """Restores it at the start, and again at any rollback, with the same result."""

    def __init__(self, state: State, info: RunInfo) -> None:
        assert info.origin is not None
        self._state = state
        self._origin, self._settings = info.origin, info.settings or {}
        self._findings: list[Finding] = []
        self._built: dict[str, Any] = {}
        self._pairs: dict[str, str] | None = None
        self._bound: dict[str, tuple[str, Any]] = {}
        self._reshaped: Collection[str] = ()

    def restore(
        self, saved: dict[str, Any], reshaped: Collection[str], *, noted: bool
    ) -> list[Finding]:
        """`reshaped` names the buffers whose shapes training changes."""
        self._reshaped = reshaped
        state, captured = self._state, self._state.capture()
        entries = {
            name: Item.of(name, live, captured[name], saved.get(name, ABSENT))
            for name, live in state.entries.items()
        }
        items = [leaf for entry in entries.values() for leaf in entry.leaves()]
        optimizers = {
            item: [other for other in items if other.drives(item)]
            for item in items
            if isinstance(item.live, Optimizer)
        }
        imported = self._origin.imported
        if imported:
            self._bind(saved, items, optimizers)

        before = None if imported else self._origin.settings or {}
        dimensions = {name: parameter.ndim for parameter, name in state.parameter_names().items()}
        starts = []
        for optimizer, schedulers in optimizers.items():
            for item in (optimizer, *schedulers):
                item.value = self._as_built(item)
            starts.append(
                OptimizerWarmStart(optimizer, schedulers, before, self._settings, self._warn)
            )
            starts[-1].decide(self._origin.step if len(optimizers) == 1 else None, dimensions)
        for item in items:
            if item.value is ABSENT:
                item.value = self._other(item)
        values = {name: entry.result() for name, entry in entries.items()}
        # Not verified: these values are fitted to new settings, and no checkpoint holds them.
        extras = {name: saved[name] for name in EXTRAS if name in saved}
        findings = state.restore(extras | values, noted=noted or bool(imported))
        for start in starts:
            start.finish()
        return findings + self._findings

    def _warn(self, message: str) -> None:
        self._findings.append(Finding(Kind.NOTE, message))

    def _as_built(self, item: Item) -> Any:
        """By a rollback, training has changed the live object, so the first sight of it is kept."""
        if item.path not in self._built:
            self._built[item.path] = map_leaves(item.now, copied)
        return map_leaves(self._built[item.path], lambda leaf: leaf)

    def _bind(
        self, saved: dict[str, Any], items: list[Item], optimizers: Mapping[Item, list[Item]]
    ) -> None:
        """Give each live object its part of an imported checkpoint, in surefoot's own form."""
        found = [item for item in items if isinstance(item.live, nn.Module)]
        models = [item for item in found if item.path == "model"] or found
        if len(models) != 1:
            raise SurefootError(
                'An imported checkpoint holds one model. Register it as state={"model": ...}.'
            )
        model, weights, old = models[0], saved["model"], saved[binding.ENTRY]
        if self._pairs is None:  # once: phases change which parameters are trainable
            lives = {
                o.path: [group["params"] for group in o.now["param_groups"]] for o in optimizers
            }
            names, olds = self._state.parameter_names(), old["optimizers"]
            self._pairs, self._bound = binding.fit(
                model.live, model.now, weights, olds, lives, names, self._origin, self._warn
            )
        model.saved = binding.weights(model.now, weights, self._pairs)
        for optimizer, schedulers in optimizers.items():
            role, positions = self._bound.get(optimizer.path, ("", None))
            if positions is not None:
                optimizer.saved = binding.optimizer(old["optimizers"][role], positions)
            for scheduler in schedulers:
                scheduler.saved = old["schedulers"].get(role, ABSENT)

    def _other(self, item: Item) -> Any:
        """The value for whatever is neither an optimizer nor one's scheduler."""
        path, saved = item.path, item.saved
        if saved is ABSENT:
            if not path.startswith("_"):
                self._warn(f"{path} starts afresh: the checkpoint has no state for it.")
            return self._as_built(item)
        if isinstance(item.live, Entry) and (saved := item.live.inherited(saved)) is None:
            return self._as_built(item)
        problems = item.live.differences(saved) if isinstance(item.live, Entry) else []
        if isinstance(item.live, nn.Module):
            free = modules.keys_under(path, self._reshaped)
            problems = modules.differences(item.now, saved if isinstance(saved, dict) else {}, free)
        if problems:
            raise binding.misfit([f"{path}: {problem}" for problem in problems])
        if isinstance(getattr(item.live, "optimizer", None), Optimizer):
            self._warn(
                f"{path} is not a torch scheduler of a registered optimizer, so it is restored as "
                "it was saved, with any rates that it holds."
            )
        return saved
