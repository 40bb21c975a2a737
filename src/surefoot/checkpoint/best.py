"""The steps with the best scores, whose checkpoints are kept."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from surefoot.folder.records import BestSteps


@dataclass(frozen=True)
class Goal:
    """The metric that picks the best checkpoint."""

    mode: str
    key: str

    def rank(self, value: float) -> float:
        """Lower is better."""
        return value if self.mode == "min" else -value


class Best:
    def __init__(self, goal: Goal | None, count: int) -> None:
        self._goal, self._count = goal, count
        self._scores: list[tuple[int, float]] = []
        self._retired: list[int] = []

    @property
    def steps(self) -> set[int]:
        return (self.record() or BestSteps()).steps

    def offer(self, step: int, value: object) -> bool:
        """Record a score. True if the step is now among the best; in a tie the earlier wins."""
        goal = self._goal
        if goal is None or not isinstance(value, int | float) or not math.isfinite(value):
            return False
        scores = [score for score in self._scores if score[0] != step] + [(step, value)]
        self._scores = sorted(scores, key=lambda s: (goal.rank(s[1]), s[0]))[: self._count]
        return (step, value) in self._scores

    def record(self) -> BestSteps | None:
        goal, scores = self._goal, [list(score) for score in self._scores]
        if goal is None:
            return BestSteps(retired=list(self._retired)) if self._retired else None
        return BestSteps(goal.key, goal.mode, scores, list(self._retired))

    def load(self, saved: BestSteps | None, held: Collection[int]) -> None:
        """A score counts only if its step is still `held`: a later best may have displaced it."""
        saved = saved or BestSteps()
        self._scores, self._retired = [], list(saved.retired)
        if self._goal and (self._goal.mode, self._goal.key) == (saved.mode, saved.key):
            self._scores = [(step, value) for step, value in saved.scores if step in held]
        else:
            # A rerun that names another metric, or none, must not delete what was best so far.
            self._retired += [step for step, _ in saved.scores]
