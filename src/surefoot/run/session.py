"""One start of a run, from taking the folder to leaving it: the core of `Run` and `Trainer`."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from surefoot.checkpoint.saver import NonFinite
from surefoot.data import Cursor, Purpose, reseed
from surefoot.errors import Stopped
from surefoot.folder.folder import RunFolder
from surefoot.group import Group
from surefoot.run.history import History
from surefoot.run.journal import Journal
from surefoot.run.options import Options, Target
from surefoot.run.origin.place import StepsIn
from surefoot.run.pace import Pace
from surefoot.run.progress import Progress, show_notices
from surefoot.run.signals import Signals, Watchdog
from surefoot.run.start import Start

log = logging.getLogger("surefoot")

TIME_LIMIT_STATUS = 75
_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Asks:
    """What any process wants done at the end of this step."""

    exit_status: int = 0
    stop: bool = False
    save_now: bool = False
    save_due: bool = False
    save_failed: bool = False
    inspect: bool = False


NOTHING = Asks()


class Session:
    """Use as a context manager, then call `begin`, and `poll` and `end_step` after each step."""

    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        entries: Mapping[str, Any],
        group: Group,
        *,
        seed: int,
        settings: Mapping[str, Any],
        conditions: Mapping[str, Any],
    ) -> None:
        """`settings` may not change on resume. `conditions` may, at the price of the same bits."""
        self.folder, self.options, self.group, self.seed = folder, options, group, seed
        self.step, self.cursor = 0, Cursor()
        self.target = Target(None, None)
        self.finished = self._looping = False
        self.journal = Journal(folder, writes=group.rank == 0)
        self.history = History(folder, options, entries, group, self.journal)
        self.stop_asked = self.save_asked = self.inspect_asked = False
        self._settings = {"seed": seed, "config": options.config, **settings}
        self.start = Start(
            folder,
            options,
            self.history,
            self.journal,
            group,
            model=entries.get("model"),
            conditions=conditions,
        )
        self._pace = Pace(options)
        self._signals, self._watchdog = Signals(), Watchdog(options.watchdog_seconds, group)
        self._deadline = time.monotonic() + (options.max_seconds or math.inf)
        self._wake = 0.0
        self._out_of_time = self._save_due = self._ends_epoch = False
        self._progress: Progress | None = None
        self._undo = contextlib.ExitStack()

    # Starting

    def __enter__(self) -> "Session":
        show_notices()
        try:
            self._signals.install()
            if self.options.deterministic:
                self._undo.enter_context(_deterministic())
            history = self.history
            history.open(self._settings)
            if history.loaded is None:
                history.check_room()
                self.start.write_info()
                self._save(block=True)
            else:
                self._take_place()
                self._pace.trained_seconds = history.loaded.run.get("seconds", 0.0)
            reseed(self.seed, 0, 1, Purpose.BUILD)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def _take_place(self) -> None:
        manifest = self.history.loaded
        assert manifest is not None
        self.step, self.cursor = manifest.step, self.start.cursor
        self.journal.newest = dict(manifest.run.get("metrics") or {})
        self.finished = self.stop_asked = self.save_asked = self._save_due = False
        self._pace.restart(self.step)

    def is_done(self, target: Target) -> bool:
        """Whether the restored run has nothing left to do."""
        return self.start.was_stopped(target) or target.reached(self.step, self.cursor)

    def use_data(self, data: dict[str, Any], steps_in: StepsIn) -> None:
        self.cursor = self.start.use_data(data, steps_in, self.step, self.cursor)

    def begin(self, target: Target, total_steps: int | None) -> None:
        """Start the loop, or find that it is finished. Nothing is refused after this."""
        history = self.history
        self.target, self.finished = target, self.is_done(target)
        if not self.finished and history.loaded is not None:
            history.check_room()
        self.start.announce(self.step, finished=self.finished)
        self._pace.failures = history.info.get("failures", 0)
        if self.finished and self.start.was_finished:
            self.say("%s is already finished, at step %d.", self.folder.location, self.step)
        else:
            history.info["target"] = {**asdict(target), "total_steps": total_steps}
            self.start.write_info()
            if self.finished != self.start.was_finished:
                history.amend(self._standing())
                self.journal.event(self.step, "finish" if self.finished else "extend")
        if self.finished and history.is_origin(history.loaded):
            self.say("Nothing is left to train: steps and epochs count those before this run too.")
        if self.finished:
            # A kill may have come between the last commit and its tidying.
            self.group.first(lambda: history.prune(history.best.steps))
            self._leave_loop()
            return
        if self.options.stop_at is not None and self.step >= self.options.stop_at:
            self._stop(TIME_LIMIT_STATUS)
        if self.options.progress and self.group.rank == 0:
            self._progress = Progress(self.step, total_steps)
        self._pace.restart(self.step)
        self._looping = True
        self._watchdog.feed(_TICK_SECONDS)

    def log_outside_loop(self) -> None:
        """Write what has been logged under the last finished step."""
        self.start.announce(self.step, finished=self.finished or self.start.was_finished)
        self.journal.end_step(self.step)
        self.journal.flush(wait=False)

    def say(self, message: str, *values: object) -> None:
        if self.group.rank == 0:
            log.info(message, *values)

    # Stepping

    def wants_attention(self) -> bool:
        """Whether this process has anything to ask. It is called every step, so it is quick."""
        if time.monotonic() >= self._wake:
            self._tick()
        return bool(
            self._signals.number
            or self._save_due
            or self._out_of_time
            or self.stop_asked
            or self.save_asked
            or self.inspect_asked
            or self.history.saver.failure
        )

    def is_stopping(self) -> bool:
        """Whether a signal or the time limit has come. A long wait inside a step polls this."""
        return self.wants_attention() and bool(self._signals.number or self._out_of_time)

    def keep_alive(self) -> None:
        """Tell the watchdog that a long evaluation is getting on."""
        if self._looping:
            self.wants_attention()

    def _tick(self) -> None:
        now, due = time.monotonic(), self._pace.due_time(self.history.saver)
        self._save_due = self._save_due or now >= due
        self._out_of_time = now >= self._deadline
        self._wake = min(now + _TICK_SECONDS, due, self._deadline)
        self._watchdog.feed(_TICK_SECONDS)
        self._show_progress()

    def _show_progress(self, *, final: bool = False) -> None:
        if self._progress is not None:
            journal, cursor = self.journal, self.cursor
            epoch = None if self.start.data is None else max(0, cursor.epoch - (cursor.batch == 0))
            loss = journal.newest.get("loss")
            self._progress.show(
                self.step, epoch, loss, journal.samples, journal.seconds, final=final
            )

    def poll(self, attention: bool | None = None) -> Asks:
        """Agree on what to do. `attention` is any process's `wants_attention`, if it is known."""
        if not (self.group.any(self.wants_attention()) if attention is None else attention):
            return NOTHING
        number = self._signals.number
        mine = Asks(
            128 + number if number else TIME_LIMIT_STATUS if self._out_of_time else 0,
            self.stop_asked,
            self.save_asked,
            self._save_due,
            self.history.saver.failure is not None,
            self.inspect_asked,
        )
        status, *flags = self.group.max(astuple(mine))
        return Asks(int(status), *map(bool, flags))

    def move(self, step: int, cursor: Cursor) -> None:
        """Count a batch as trained on. `end_step` follows."""
        self._ends_epoch = cursor.epoch != self.cursor.epoch
        self.step, self.cursor = step, cursor

    def jump(self, step: int) -> None:
        """Go on from a later step, whose state came from somewhere other than the folder."""
        if step != self.step:
            self.move(step, self.cursor)
            self.end_step(0, replace(self.poll(), save_now=True))

    def end_step(
        self, samples: int, asks: Asks, hold: Callable[[bool], bool] | None = None
    ) -> None:
        """Log the step, then save, stop or finish if it is time to.

        `hold(stopping)` may put off a save that is merely due.
        """
        step, cursor, ends_epoch = self.step, self.cursor, self._ends_epoch
        self.journal.samples += samples
        self.journal.end_step(step)
        if asks.save_failed:
            self.history.saver.wait()
        if asks.stop or self.target.reached(step, cursor):
            self._finish(asks)
            return
        status, stop_at = asks.exit_status, self.options.stop_at
        if stop_at is not None and step >= stop_at:
            status = TIME_LIMIT_STATUS
        urgent = asks.save_now or step >= self._pace.permanent_step
        due = asks.save_due or step >= self._pace.due_step
        if not (urgent or due or status or (ends_epoch and self.options.cadence.epoch)):
            return
        if not urgent and hold is not None and hold(bool(status)):
            self._save_due = True
            return
        if step > self.history.saved_step:
            self._save(block=bool(status))
        if status:
            self._stop(status)

    def _standing(self) -> dict[str, Any]:
        stopped = self.finished and not self.target.reached(self.step, self.cursor)
        return {"finished": self.finished, "stopped": stopped, "target": asdict(self.target)}

    def _save(self, *, block: bool) -> None:
        began = time.perf_counter()
        self.journal.flush()
        self.journal.count_from(self.step)
        self.journal.report_time(self.step)
        self._pace.restart(self.step)
        self.save_asked = self._save_due = False
        self._wake = 0.0
        fields = {
            **self._standing(),
            "metrics": self.journal.newest_as_json(),
            "environment": self.start.conditions,
            "seconds": round(self._pace.trained_seconds, 3),
        }
        self.history.save(self.step, self.cursor, fields, block=block)
        if self.start.announced:
            self.journal.seconds["save"] += time.perf_counter() - began

    def borrow_from(self, optimizer: Optimizer) -> RemovableHandle:
        """Let saves copy its state during the next step, by making its updates wait for that."""
        saver, seconds = self.history.saver, self.journal.seconds

        @torch.compiler.disable  # the user may have compiled the optimizer's step
        def settle() -> None:
            seconds["save"] += saver.settle()

        self.history.lenders.append(optimizer)
        return optimizer.register_step_pre_hook(lambda *_: settle() if saver.unsettled else None)

    def roll_back(self, at_most: int, reason: str) -> None:
        """Go back to the newest sound checkpoint up to a step."""
        with contextlib.suppress(NonFinite):
            self.history.saver.wait()
        reached = self.step
        self.journal.values = {}
        self.journal.report_time(reached)
        self.history.roll_back(at_most)
        self._take_place()
        self.journal.rewind(self.step, expect_replay=False)
        self.journal.event(reached, "rollback", to=self.step, reason=reason)
        if self.group.rank == 0:
            log.warning("Rolling back to step %d: %s", self.step, reason)

    # Leaving

    def _finish(self, asks: Asks) -> None:
        self.finished = True
        if self.step > self.history.saved_step:
            self._save(block=True)
        else:
            self.history.amend(self._standing())
        self.journal.event(self.step, "finish")
        self._leave_loop()
        if asks.exit_status > 128:
            raise Stopped(asks.exit_status)

    def _stop(self, status: int) -> None:
        self.history.saver.wait()
        reason = "time limit" if status == TIME_LIMIT_STATUS else f"signal {status - 128}"
        self.journal.event(self.step, "stop", reason=reason)
        self._leave_loop()
        self.say("Saved step %d and stopped (%s). Run again to go on.", self.step, reason)
        raise Stopped(status)

    def _leave_loop(self) -> None:
        self._show_progress(final=True)
        if self._progress is not None:
            self._progress.close()
            self._progress = None
        self._looping = False
        self._watchdog.stop()
        if self.finished:
            self._signals.uninstall()
        reseed(self.seed, self.step, 0, Purpose.BETWEEN)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._looping = False
        ending: Any = "finished" if self.finished else "stopped"
        if isinstance(error, Exception):
            ending = "failed"
        with contextlib.ExitStack() as stack:
            stack.push(self._undo)
            stack.callback(self._signals.uninstall)
            stack.callback(self._watchdog.stop)
            if self._progress is not None:
                stack.callback(self._progress.close)
            if isinstance(error, KeyboardInterrupt):
                # The lock must outlive a save in progress, and the user must not have to.
                threading.Thread(target=self._release, args=(ending, error), daemon=True).start()
                return
            self._release(ending, error)
        if error is None and self._signals.number:
            raise Stopped(128 + self._signals.number)

    def _release(self, ending: Any, error: BaseException | None) -> None:
        try:
            try:
                self.journal.flush(wait=error is None)
            finally:
                self.history.saver.wait()
        except Exception as failure:
            if error is None:
                raise
            log.warning("The last writes to the run folder also failed: %s", failure)
        finally:
            if self.journal.trackers is not None:
                self.journal.trackers.close(ending)
            if self.group.rank == 0:
                self.folder.release()


@contextlib.contextmanager
def _deterministic() -> Any:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
