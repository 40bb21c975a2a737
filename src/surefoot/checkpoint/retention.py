"""Which checkpoints stay: the newest, the best, and those that are kept for good."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from surefoot.folder.records import BestSteps, CheckpointRecord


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


class Kept:
    def __init__(self, every: int | None) -> None:
        self._every = every
        self._steps: set[int] = set()

    def __contains__(self, step: int) -> bool:
        return step in self._steps

    def add(self, step: int) -> None:
        self._steps.add(step)

    def up_to(self, step: int) -> list[int]:
        """What the checkpoint of a step lists."""
        self._steps |= _multiples([step], self._every)
        return sorted(each for each in self._steps if each <= step)

    def load(self, step: int, record: CheckpointRecord, held: Sequence[int]) -> list[int]:
        """Go on from a checkpoint. Returns the steps that this undoes, to be saved again."""
        undone = sorted(each for each in self._steps if each > step)
        self._steps = {
            *undone,
            *set(held).intersection(record.kept),
            *_multiples(held, self._every),
        }
        return undone


def _multiples(steps: Iterable[int], every: int | None) -> set[int]:
    return {step for step in steps if every and step % every == 0}


def doomed(
    steps: Iterable[int],
    *,
    keep: int,
    protected: Collection[int] = (),
    rollback_window: int | None = None,
    best_at: Callable[[int], Collection[int]] = lambda step: (),
) -> list[int]:
    """The steps that no rule keeps, ascending.

    Kept are the newest `keep`, the `protected`, and the rollback point: the newest step at least
    `rollback_window` behind the newest of all, or else the oldest. A rollback undoes the scores
    after its checkpoint, so the steps that were `best_at` any that it may return to are kept too.
    """
    ordered = sorted(set(steps))
    kept = {*ordered[-max(keep, 1) :], *protected}
    if rollback_window is not None and ordered:
        behind = (step for step in ordered if step <= ordered[-1] - rollback_window)
        point = max(behind, default=ordered[0])
        for step in (step for step in reversed(ordered) if step >= point):
            if step == point or step in kept:
                kept.update((step, *best_at(step)))
    return [step for step in ordered if step not in kept]
