"""Which checkpoints to delete."""

from collections.abc import Collection, Iterable


def doomed(
    steps: Iterable[int],
    *,
    keep: int,
    best: Collection[int] = (),
    keep_every: int | None = None,
    rollback_window: int | None = None,
) -> list[int]:
    """The steps that no rule keeps, ascending.

    Kept are the newest `keep`, the `best`, every multiple of `keep_every`, and the rollback point:
    the newest step at least `rollback_window` behind the newest of all, or else the oldest.
    """
    ordered = sorted(set(steps))
    kept = {*ordered[-max(keep, 1) :], *best}
    if keep_every:
        kept.update(step for step in ordered if step % keep_every == 0)
    if rollback_window is not None and ordered:
        behind = (step for step in ordered if step <= ordered[-1] - rollback_window)
        kept.add(max(behind, default=ordered[0]))
    return [step for step in ordered if step not in kept]
