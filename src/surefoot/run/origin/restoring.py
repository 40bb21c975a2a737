"""Restoring the first checkpoint of a branched or imported run."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from surefoot.checkpoint import modules
from surefoot.checkpoint.importing import binding
from surefoot.checkpoint.state import Entry, State
from surefoot.checkpoint.tree import map_leaves
from surefoot.checkpoint.weights import copied
from surefoot.errors import SurefootError
from surefoot.run.origin.items import ABSENT, Item
from surefoot.run.origin.learner import Carry

log = logging.getLogger("surefoot")


class Origin:
    """Restores it at the start, and again at any rollback, with the same result."""

    def __init__(
        self, state: State, origin: Mapping[str, Any], settings: Mapping[str, Any], *, speaks: bool
    ) -> None:
        self._state, self._origin, self._settings, self._speaks = state, origin, settings, speaks
        self._said: set[str] = set()
        self._built: dict[str, Any] = {}
        self._pairs: dict[str, str] | None = None
        self._bound: dict[str, tuple[str, Any]] = {}
        self._reshaped: Collection[str] = ()

    def restore(self, saved: dict[str, Any], reshaped: Collection[str]) -> None:
        """`reshaped` names the buffers whose shapes training changes."""
        self._reshaped = reshaped
        state, captured = self._state, self._state.capture()
        entries = {
            name: Item.of(name, live, captured[name], saved.get(name, ABSENT))
            for name, live in state.entries.items()
        }
        items = [leaf for entry in entries.values() for leaf in entry.leaves()]
        learners = {
            item: [other for other in items if other.drives(item)]
            for item in items
            if isinstance(item.live, Optimizer)
        }
        imported = self._origin["kind"] == "import"
        if imported:
            self._bind(saved, items, learners)

        before = None if imported else self._origin["settings"] or {}
        dimensions = {name: parameter.ndim for parameter, name in state.parameter_names().items()}
        carries = []
        for optimizer, schedulers in learners.items():
            for item in (optimizer, *schedulers):
                item.value = self._as_built(item)
            carries.append(Carry(optimizer, schedulers, before, self._settings, self._warn))
            carries[-1].decide(self._origin["step"] if len(learners) == 1 else None, dimensions)
        for item in items:
            if item.value is ABSENT:
                item.value = self._other(item)
        state.restore({name: entry.result() for name, entry in entries.items()})
        for carry in carries:
            carry.finish()

    def _warn(self, message: str) -> None:
        if self._speaks and message not in self._said:
            self._said.add(message)
            log.warning(message)

    def _as_built(self, item: Item) -> Any:
        """By a rollback, training has changed the live object, so the first sight of it is kept."""
        if item.path not in self._built:
            self._built[item.path] = map_leaves(item.now, copied)
        return map_leaves(self._built[item.path], lambda leaf: leaf)

    def _bind(
        self, saved: dict[str, Any], items: list[Item], learners: Mapping[Item, list[Item]]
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
            self._pairs = pairs = binding.pair_weights(model.now, weights, self._warn)
            lives = {o.path: [group["params"] for group in o.now["param_groups"]] for o in learners}
            in_model_order = (pairs[key] for key in model.now if key in pairs)
            order = weights if self._origin["ordered"] else in_model_order
            names, known = self._state.parameter_names(), self._origin["groupings"]
            parameters = binding.parameters(model.live, model.now, pairs, order, names)
            if lives:
                self._bound = binding.bind(old["optimizers"], lives, parameters, known)
            elif old["optimizers"]:
                self._warn("The old optimizer's state is not used: this run has no optimizer.")
        model.saved = binding.weights(model.now, weights, self._pairs)
        for optimizer, schedulers in learners.items():
            role, positions = self._bound.get(optimizer.path, ("", None))
            if positions is not None:
                optimizer.saved = binding.optimizer(old["optimizers"][role], positions)
            for scheduler in schedulers:
                scheduler.saved = old["schedulers"].get(role, ABSENT)

    def _other(self, item: Item) -> Any:
        """The value for whatever is neither an optimizer nor one's scheduler."""
        path, saved = item.path, item.saved
        if path == "_judge":  # best scores and patience start anew
            return self._as_built(item)
        if saved is ABSENT:
            if not path.startswith("_"):
                self._warn(f"{path} starts afresh: the checkpoint has no state for it.")
            return self._as_built(item)
        if path == "_guard":  # what it learnt was about the parent's next steps
            return {**saved, "condemned": {}, "streak": 0, "recent": {}}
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
