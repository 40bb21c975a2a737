"""What finding state adds to a save of 1 GB under the Lightning integration."""

import os
import random
import threading
from collections import defaultdict
from contextlib import ExitStack
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

from torch import nn

from benchmarks import peers, workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, in_fork
from surefoot.group.watch import SAVING_THREAD
from surefoot.state.found import Found

_WAYS = ("with", "without")
_GROUP = 5
_NOTHING_FOUND = dict.fromkeys(("capture", "_changes"), lambda *_: {})


def measure(setup: Setup) -> list[Figure]:
    if not setup.has_peer("lightning"):
        return []
    peers.preload("lightning")
    workload, figures = workloads.stack(*setup.size((20, 2048), (2, 256))), []
    for name, has_teacher in (("a model alone", False), ("with a teacher", True)):
        seconds = in_fork(_saves, setup, workload, has_teacher, setup.size(7 * _GROUP, 1))
        for part in ("to durable", "blocked", "CPU time"):
            ours, bare = (_fastest(seconds[part, way]) for way in _WAYS)
            figures += [
                milliseconds(f"{name}, {part}: without finding", bare),
                ratio(f"{name}, {part}: with over without", ours, bare),
            ]
    return figures


def _fastest(seconds: list[float]) -> list[float]:
    """Of each group of saves. A stall can make one take four times as long as the next."""
    return [min(seconds[first : first + _GROUP]) for first in range(0, len(seconds), _GROUP)]


def _saves(
    setup: Setup, workload: workloads.Workload, has_teacher: bool, rounds: int
) -> dict[tuple[str, str], list[float]]:
    """One fit that saves after each step, in the two ways by turns. The first round is left out.

    The teacher is a second model that only a callback holds. It never changes, so it is not
    written, but each save reads it to find that out.
    """
    from lightning.pytorch import Callback

    from surefoot.integrations.lightning import Trainer

    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    draws = random.Random(0)  # a fixed order can fall in step with the page cache's own cycle
    ways = [way for _ in range(1 + rounds) for way in draws.sample(_WAYS, 2)]
    patches = ExitStack()

    class Stopwatch(Callback):
        def __init__(self, teacher: nn.Module | None) -> None:
            self.teacher, self.way = teacher, None

        def on_train_batch_end(self, trainer: Any, *_: object) -> None:
            self.way = ways[trainer.global_step - 1] if trainer.global_step <= len(ways) else None
            if self.way == "without":
                patches.enter_context(patch.multiple(Found, **_NOTHING_FOUND))
            os.sync()
            self.began = perf_counter(), process_time()

        def on_train_batch_start(self, *_: object) -> None:
            if self.way is None:
                return
            seconds["blocked", self.way].append(perf_counter() - self.began[0])
            for thread in threading.enumerate():
                if thread.name == SAVING_THREAD:
                    thread.join()
            seconds["to durable", self.way].append(perf_counter() - self.began[0])
            seconds["CPU time", self.way].append(process_time() - self.began[1])
            patches.close()

    def trainer(**given: Any) -> Any:
        stopwatch = Stopwatch(workload.model() if has_teacher else None)
        return Trainer(
            **given, callbacks=[stopwatch], max_steps=len(ways) + 1, save_every=1, keep=1
        )

    with patch("lightning.pytorch.Trainer", trainer):
        peers.lightning(workload, setup.new_folder())
    return {key: values[1:] for key, values in seconds.items()}
