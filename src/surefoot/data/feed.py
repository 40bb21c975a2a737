"""What every feed does, and the settings that it is opened with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from surefoot.data.batch import Batch, Cursor


@dataclass(frozen=True)
class Loading:
    """How to make batches. A DataLoader brings its own settings instead."""

    batch_size: int | None = None
    """Samples in a step, over all processes."""
    micro_batch_size: int | None = None
    """None: one micro-batch for each process."""
    shuffle: bool = True
    collate_fn: Callable[[Any], Any] | None = None
    workers: int = 0
    drop_last: bool = False
    lengths: Any = None
    max_tokens: int | None = None
    pin_memory: bool = False
    persistent: bool = False
    """Keep workers between epochs. They would miss a change that user code makes to the data."""


class Feed(ABC):
    """The batches of a run, from any cursor. On several processes, all iterate in step."""

    @abstractmethod
    def epoch(self, cursor: Cursor) -> Generator[Batch, None, None]:
        """The rest of the cursor's epoch. It may be closed early, and called with any cursor."""

    @abstractmethod
    def steps_in(self, epoch: int) -> int | None:
        """How many batches the epoch should have, if that is known. `Batch.last` decides."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON of what decides the order of samples, to compare on resume."""

    @abstractmethod
    def close(self) -> None:
        """End the workers."""
