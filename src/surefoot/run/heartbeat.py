"""Signs of life while the loop runs: the watchdog, the progress bar, and word of slow ranks."""

import logging
import time

from surefoot.data import Cursor
from surefoot.group import Topology
from surefoot.run.log import RunLog
from surefoot.run.options import Options
from surefoot.run.progress import Progress
from surefoot.run.resume import Plan
from surefoot.run.signals import Watchdog

log = logging.getLogger("surefoot")

_TICK_SECONDS = 0.2


class Heartbeat:
    def __init__(self, options: Options, topology: Topology, run_log: RunLog) -> None:
        self._topology, self._log, self._shows = topology, run_log, options.progress
        self._watchdog = Watchdog(options.watchdog_seconds, topology.world)
        self._progress: Progress | None = None
        self._looping = self._has_epochs = False
        self._next_tick = 0.0

    def start(self, step: int, plan: Plan) -> None:
        if self._shows and self._topology.writes:
            self._progress = Progress(step, plan.total_steps)
        self._looping, self._has_epochs = True, bool(plan.work and plan.work.data)
        self._watchdog.feed(_TICK_SECONDS)

    def count_tokens(self, tokens: int) -> None:
        if self._progress is not None:
            self._progress.count_tokens(tokens)

    def beat(self, step: int, cursor: Cursor) -> None:
        if self._looping and (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self._watchdog.feed(_TICK_SECONDS)
            self.show(step, cursor)
            for rank, share in self._topology.world.new_stragglers():
                self._log.event(step, "straggler", rank=rank, share=round(share, 2))
                if self._topology.writes:
                    message = "Rank %d keeps the others waiting, %.0f%% of the time."
                    log.warning(message, rank, 100 * share)

    def show(self, step: int, cursor: Cursor, *, final: bool = False) -> None:
        if self._progress is not None:
            epoch = max(0, cursor.epoch - (cursor.batch == 0)) if self._has_epochs else None
            loss = self._log.newest.get("loss")
            self._progress.show(
                step, epoch, loss, self._log.samples, self._log.seconds, final=final
            )

    def stop(self) -> None:
        self._looping = False
        self._watchdog.stop()
        if self._progress is not None:
            self._progress.close()
            self._progress = None
