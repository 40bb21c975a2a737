"""Which checkpoints to delete."""

from collections.abc import Callable, Collection, Iterable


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
