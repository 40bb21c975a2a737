"""Changes to a run's later steps. They are stored with the run, so a step stays a pure function."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from surefoot.errors import Damage, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.folder.records import RunInfo

AMENDMENTS = "amendments.json"
LR_SCALE, SKIP, COOLDOWN = "lr_scale", "skip_steps", "cooldown_steps"
NEXT = 0
"""In place of a step that is not yet known: the first that the run has not taken."""
TRAINERS_ENTRY = "_judge"
"""The entry of early stopping, which every Trainer saves and no other loop does."""


@dataclass(frozen=True)
class Amendment:
    step: int
    """The first that it affects, numbered as in the log."""
    name: str
    value: float
    total: int | None = None
    """Of a cool-down: the length of the parent run, which the schedules keep."""

    @classmethod
    def of(cls, content: Any) -> "Amendment":
        """Raises ValueError unless `content` is what `as_json` gives."""
        rest = dict(content) if isinstance(content, Mapping) else {}
        step = rest.pop("step", None)
        total = rest.pop("total_steps", None) if COOLDOWN in rest else None
        sound_total = total is None or (type(total) is int and total >= 0)
        if type(step) is int and step >= 0 and sound_total and len(rest) == 1:
            [(name, value)] = rest.items()
            kinds = {LR_SCALE: (int, float), SKIP: (int,), COOLDOWN: (int,)}.get(name, ())
            if type(value) in kinds and 0 < value < math.inf:
                return cls(step, name, value, total)
        raise ValueError(f"{content!r:.80} is not an amendment")

    def as_json(self) -> dict[str, Any]:
        total = {} if self.total is None else {"total_steps": self.total}
        return {"step": self.step, self.name: self.value, **total}

    @property
    def steps(self) -> range:
        """Of a skip or a cool-down."""
        return range(self.step, self.step + int(self.value))

    def replaces(self, older: "Amendment") -> bool:
        """An lr_scale holds to the end, so it replaces those that would begin after it."""
        return self == older or (self.name == older.name == LR_SCALE and self.step <= older.step)

    def __str__(self) -> str:
        if self.name == LR_SCALE:
            return f"lr_scale={self.value:g} from step {self.step}"
        span = f"{self.step}-{self.steps[-1]}" if self.value > 1 else str(self.step)
        return f"skip={span}" if self.name == SKIP else f"cool-down over steps {span}"


@dataclass(frozen=True)
class Amendments:
    """In the order of their steps and, within a step, of their making."""

    all: tuple[Amendment, ...] = ()

    @classmethod
    def read(cls, folder: RunFolder) -> "Amendments":
        content = folder.read_json(AMENDMENTS)
        listed = [] if content is None else content.get("amendments")
        try:
            return cls().adding(map(Amendment.of, listed if isinstance(listed, list) else [listed]))
        except ValueError as error:
            raise Damage(
                f"{folder.store.path(AMENDMENTS)} is damaged: {error}. Restore it from a copy, or "
                'correct it from the "amend" lines of events.jsonl.',
                AMENDMENTS,
            ) from None

    def write(self, folder: RunFolder) -> None:
        folder.write_json(AMENDMENTS, {"amendments": self.as_json()})

    def as_json(self) -> list[dict[str, Any]]:
        return [each.as_json() for each in self.all]

    def adding(self, more: Iterable[Amendment]) -> "Amendments":
        return Amendments(tuple(sorted((*self.all, *more), key=lambda each: each.step)))

    def up_to(self, step: int) -> "Amendments":
        return Amendments(tuple(each for each in self.all if each.step <= step))

    def without_cooldown(self) -> "Amendments":
        return Amendments(tuple(each for each in self.all if each.name != COOLDOWN))

    def skips(self, step: int) -> bool:
        return any(each.name == SKIP and step in each.steps for each in self.all)

    @property
    def cooldown(self) -> Amendment | None:
        """The run's last steps, over which its rate falls towards 0."""
        return next((each for each in reversed(self.all) if each.name == COOLDOWN), None)

    def lr_scale(self, step: int) -> float:
        """The factor on a step's rates. Each lr_scale replaces the one before it."""
        scales = [e.value for e in self.all if e.name == LR_SCALE and e.step <= step]
        scale, cooldown = scales[-1] if scales else 1.0, self.cooldown
        if cooldown is not None and step in cooldown.steps:
            return scale * (cooldown.steps.stop - step) / len(cooldown.steps)
        return scale


def require_amendable(location: str, manifest: Manifest, *, rates: bool) -> None:
    """Refuse what the run that saved a checkpoint could not apply. `rates`: it changes those."""
    info = manifest.record.info or RunInfo()
    if TRAINERS_ENTRY not in manifest.state["entries"]:
        raise SurefootError(
            f"{location} was not saved by a surefoot.Trainer, which alone can amend its steps. "
            "Use `surefoot branch`, and make the change in your script."
        )
    if info.environment.get("repeatable") is False:
        raise SurefootError(f"{location} is a swarm's peer, which cannot take steps of its own.")
    optimizers = (v for key, v in (info.settings or {}).items() if key.startswith("optimizer"))
    groups = [group for each in optimizers for group in each["groups"]]
    if rates and groups and not any(group.get("lr") for group in groups):
        raise SurefootError(f"The optimizer of {location} has no learning rate to change.")


def place(wanted: Iterable[Amendment], reached: int) -> list[Amendment]:
    return [replace(each, step=reached + 1) if each.step == NEXT else each for each in wanted]


def amend(folder: RunFolder, wanted: Iterable[Amendment], reached: int) -> list[Amendment]:
    """Store all of them or none, and return them with their steps. The caller holds the folder.

    `reached` is the last step that the run has taken, even if a kill has since undone it.
    """
    stored = Amendments.read(folder)
    placed = place(wanted, reached)
    # A job's script may ask for the same again at every start.
    new = [each for each in placed if each.step > reached or each not in stored.all]
    if past := next((each for each in new if each.step <= reached), None):
        earlier = [step for step in folder.steps() if step < past.step]
        way_out = "No checkpoint before it is kept, so `surefoot branch` cannot go back there."
        if earlier:
            way_out = (
                f"To change it, use `surefoot branch {folder.location} --step {earlier[-1]} "
                "--out NEW`, and amend NEW."
            )
        raise SurefootError(f"Step {past.step} is past: the run has reached {reached}. {way_out}")
    if new:
        kept = (old for old in stored.all if not any(each.replaces(old) for each in new))
        Amendments(tuple(kept)).adding(new).write(folder)
    for each in new:
        folder.events.append(each.step, "amend", **{each.name: each.value})
    folder.events.sync()  # no step that is redone would write them again
    return placed
