"""What every feed does, and the settings that it is opened with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch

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
    prefetch_to: torch.device | None = None
    """The GPU to move each batch to during the step before it. For training only."""
    persistent: bool = False
    """Keep workers between epochs. They would miss a change that user code makes to the data."""


class Feed(ABC):
    """The batches of a run, from any cursor. On several processes, all iterate in step."""

    @abstractmethod
    def epoch(self, cursor: Cursor) -> Generator[Batch, None, None]:
        """The rest of the cursor's epoch. It may be closed early, and called with any cursor."""

    def seek(self, cursor: Cursor) -> str | None:
        """Get ready to go on from a checkpoint's cursor. Call it once, before `epoch`.

        Returns how the data up to there differs from what was trained on, if that can be seen.
        """
        return None

    @abstractmethod
    def steps_in(self, epoch: int) -> int | None:
        """How many batches the epoch should have, if that is known. `Batch.last` decides."""

    def steps_if_quick(self, epoch: int) -> int | None:
        """As `steps_in`, but None where a count of all epochs up to this one would slow a start."""
        return self.steps_in(epoch)

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON of what decides the order of samples, to compare on resume."""

    @abstractmethod
    def close(self) -> None:
        """End the workers."""
