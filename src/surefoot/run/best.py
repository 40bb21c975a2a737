"""The steps with the best scores, whose checkpoints are kept."""

import math
from typing import Any

from surefoot.run.options import Goal


class Best:
    def __init__(self, goal: Goal | None, count: int) -> None:
        self.goal = goal
        self._count = count
        self._scores: list[tuple[int, float]] = []
        self._retired: list[int] = []

    @property
    def steps(self) -> set[int]:
        return {step for step, _ in self._scores} | set(self._retired)

    def offer(self, step: int, value: object) -> bool:
        """Record a score. True if the step is now among the best; in a tie the earlier wins."""
        goal = self.goal
        if goal is None or not isinstance(value, int | float) or not math.isfinite(value):
            return False
        scores = [score for score in self._scores if score[0] != step] + [(step, value)]
        self._scores = sorted(scores, key=lambda s: (goal.rank(s[1]), s[0]))[: self._count]
        return (step, value) in self._scores

    def as_json(self) -> dict[str, Any] | None:
        if self.goal is None and not self._retired:
            return None
        return {
            "key": self.goal and self.goal.key,
            "mode": self.goal and self.goal.mode,
            "scores": [list(score) for score in self._scores],
            "retired": list(self._retired),
        }

    def load(self, saved: dict[str, Any] | None) -> None:
        self._scores, self._retired = [], []
        if saved is None:
            return
        self._retired = list(saved.get("retired", []))
        if self.goal == Goal(saved["mode"], saved["key"]):
            self._scores = [(step, value) for step, value in saved["scores"]]
        else:
            # A rerun that names another metric, or none, must not delete what was best so far.
            self._retired += [step for step, _ in saved["scores"]]
