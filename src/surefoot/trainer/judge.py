"""What validation results decide: the best checkpoint, a plateau's rate, and early stopping."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot.checkpoint.state import Entry
from surefoot.errors import SurefootError, nearest
from surefoot.run.options import Goal
from surefoot.trainer.phases import Stage


class Judge(Entry):
    def __init__(self, goal: Goal | None, patience: int | None, stages: Sequence[Stage]) -> None:
        self._goal = goal or Goal("min", "loss")
        self._patience = patience
        schedulers = (stage.scheduler for stage in stages)
        self._plateaus = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self._best: float | None = None
        self._misses = 0

    @property
    def needs_validation(self) -> bool:
        return bool(self._patience or self._plateaus)

    def score(self, results: Mapping[str, float]) -> float:
        key = self._goal.key.removeprefix("valid/")
        if key not in results:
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
