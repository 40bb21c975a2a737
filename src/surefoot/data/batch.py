"""What a feed yields, and the position that it resumes from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Cursor:
    """A place in the data, between two batches."""

    epoch: int = 0
    batch: int = 0
    """Batches done in this epoch."""
    sample: int | None = 0
    """Samples done in this epoch. None: derive it from `batch`, rolling into later epochs."""
    stream: Any = None
    """This process's stream state, if the stream has one. It may be set at an epoch's start."""


@dataclass(slots=True)
class MicroBatch:
    """What goes through the model at once."""

    index: int
    """Its place in the global batch. Stand-ins are numbered after all real micro-batches."""
    data: Any
    samples: int
    """0 marks a stand-in: real samples, which an idle process runs at weight 0."""
    moved: Any = None
    """A copy of `data` on the device, if it was made early."""

    def take(self) -> Any:
        """The copy on the device, once, so that its memory is freed after use. Else `data`."""
        moved, self.moved = self.moved, None
        return self.data if moved is None else moved


@dataclass(slots=True)
class Batch:
    """This process's part of one step's samples."""

    epoch: int
    number: int
    """Its place in the epoch, from 0."""
    micro_batches: list[MicroBatch]
    """A contiguous block of the global ones, then stand-ins: as many on every process."""
    count: int
    """Real micro-batches over all processes."""
    samples: int
    """Samples over all processes."""
    indices: list[Any] | None
    """The samples of all processes. None where each process picks its own, as streams do."""
    last: bool
    """Whether it ends its epoch."""
    after: Cursor
    tokens: int = 0
    """Over all processes, if the data set says how many a sample holds. For progress only."""
