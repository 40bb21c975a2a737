"""The steps whose checkpoints are kept for good."""

from collections.abc import Iterable, Sequence

from surefoot.folder.records import CheckpointRecord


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
        # Release 0.2 wrote no list, only the setting.
        every = record.info.options.get("keep_every") if record.info else None
        self._steps = {*undone, *(each for each in held if each in record.kept)}
        self._steps |= _multiples(held, every) | _multiples(held, self._every)
        return undone


def _multiples(steps: Iterable[int], every: int | None) -> set[int]:
    return {step for step in steps if every and step % every == 0}
