"""What validation results decide: the best checkpoint, a plateau's rate, and early stopping."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot.checkpoint.retention import Goal
from surefoot.errors import SurefootError, nearest
from surefoot.state.state import Entry
from surefoot.trainer.phases import BuiltPhase


class EarlyStopping(Entry):
    def __init__(
        self, goal: Goal | None, patience: int | None, phases: Sequence[BuiltPhase]
    ) -> None:
        self._goal = goal or Goal("min", "loss")
        self._patience = patience
        schedulers = (phase.scheduler for phase in phases)
        self._plateaus = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self._best: float | None = None
        self._misses = 0

    @property
    def needs_validation(self) -> bool:
        return bool(self._patience or self._plateaus)

    def is_among(self, keys: Iterable[str]) -> bool:
        """Whether the goal is one of some keys of `evaluate`."""
        return self._key(list(keys)) is not None

    def _key(self, keys: Sequence[str]) -> str | None:
        """Of several validation sets, a goal that names none means the first."""
        key = self._goal.key.removeprefix("valid/")
        first_set = keys[0].removesuffix("loss") if keys else ""
        return next((each for each in (key, first_set + key) if each in keys), None)

    def score(self, results: Mapping[str, float]) -> float:
        if (key := self._key(list(results))) is None:
            key = self._goal.key.removeprefix("valid/")
            raise SurefootError(
                f"best names {key!r}, which evaluation does not give. {nearest(key, results)}"
            )
        return results[key]

    def count(self, score: float) -> bool:
        """Take in a scheduled evaluation's score. True if patience has run out."""
        for plateau in self._plateaus:
            plateau.step(score)
        rank = self._goal.rank
        if math.isfinite(score) and (self._best is None or rank(score) < rank(self._best)):
            self._best, self._misses = score, 0
        else:
            self._misses += 1
        return self._patience is not None and self._misses >= self._patience

    def capture(self) -> dict[str, Any]:
        return {
            "goal": [self._goal.mode, self._goal.key],
            "best": self._best,
            "misses": self._misses,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        same = Goal(*saved["goal"]) == self._goal
        self._best, self._misses = (saved["best"], saved["misses"]) if same else (None, 0)

    def inherited(self, saved: dict[str, Any]) -> None:
        """In a branch, the best score and the patience start anew."""
