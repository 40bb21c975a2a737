"""Signs of life while the loop runs: a bar or plain lines, the watchdog, and word of slow ranks."""

import faulthandler
import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from surefoot.data import Cursor
from surefoot.errors import printable
from surefoot.group import Group, Topology
from surefoot.run.log import RunLog
from surefoot.run.options import Options
from surefoot.run.resume import Plan

log = logging.getLogger("surefoot")

_FIRST_LINE_SECONDS = 5.0
_LONGEST_GAP_SECONDS = 60.0
_TICK_SECONDS = 0.2


class _Fallback(logging.Handler):
    """Shows notices on stderr, for as long as the program sets up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not logging.root.handlers:
            try:
                print(f"surefoot: {self.format(record)}", file=sys.stderr, flush=True)
            except (OSError, ValueError):
                self.handleError(record)


def _without_control_codes(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def show_notices() -> None:
    log.addFilter(_without_control_codes)
    if not log.handlers:
        log.addHandler(_Fallback())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


class Progress:
    def __init__(self, step: int, total: int | None) -> None:
        self._total = total
        self._first_step = step
        self._began = self._shown = time.monotonic()
        self._gap = _FIRST_LINE_SECONDS
        self._bar = _open_bar(step, total)
        self._tokens = 0

    def count_tokens(self, tokens: int) -> None:
        self._tokens += tokens

    def show(
        self,
        step: int,
        epoch: int | None,
        loss: object,
        samples: int,
        seconds: Mapping[str, float],
        *,
        final: bool = False,
    ) -> None:
        """`samples` and `seconds` are totals since this start."""
        now = time.monotonic()
        if step <= self._first_step:
            return
        if self._bar is None and not final and now - self._shown < self._gap:
            return
        elapsed = max(now - self._began, 1e-9)
        speed = (step - self._first_step) / elapsed
        fields = [f"step {step}" + (f"/{self._total}" if self._total else "")]
        if epoch is not None:
            fields.append(f"epoch {epoch + 1}")
        if isinstance(loss, float):
            fields.append(f"loss {loss:.4g}")
        if self._tokens:
            fields.append(f"{self._tokens / elapsed:,.0f} tokens/s")
        elif samples:
            fields.append(f"{samples / elapsed:,.1f} samples/s")
        else:
            fields.append(f"{speed:,.1f} steps/s")
        if self._total and not final:
            fields.append(f"{timedelta(seconds=round(max(0, self._total - step) / speed))} left")
        shares = " ".join(f"{k} {v / elapsed:.0%}" for k, v in seconds.items() if v > elapsed / 200)
        text = "  ".join(fields)
        if self._bar is None:
            self._shown, self._gap = now, min(self._gap * 1.25, _LONGEST_GAP_SECONDS)
            log.info("%s  (%s)", text, shares)
        else:
            self._bar.draw(step, text, shares)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _open_bar(step: int, total: int | None) -> "_TerminalBar | _NotebookBar | None":
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _NotebookBar(total)
    return _TerminalBar(step, total) if sys.stderr is not None and sys.stderr.isatty() else None


class _TerminalBar:
    def __init__(self, step: int, total: int | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        shares = Column(ratio=2, no_wrap=True)
        self._live = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=6)),
            TextColumn("{task.description}", markup=False),
            TextColumn("{task.fields[shares]}", "dim", markup=False, table_column=shares),
            console=Console(stderr=True),
            auto_refresh=False,  # a refresh thread could hold a lock at the moment workers fork
            redirect_stdout=sys.stdout.isatty(),
            expand=True,
        )
        self._task = self._live.add_task("", total=total, completed=step, shares="")
        self._live.start()

    def draw(self, step: int, text: str, shares: str) -> None:
        self._live.update(self._task, completed=step, description=text, shares=shares, refresh=True)

    def close(self) -> None:
        self._live.stop()


class _NotebookBar:
    """Plain text that a carriage return redraws: notebooks know no cursor codes."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._width = 0

    def draw(self, step: int, text: str, shares: str) -> None:
        bar = ("━" * (20 * step // self._total)).ljust(20, "·") + " " if self._total else ""
        line = f"{bar}{text}  ({shares})".ljust(self._width)
        self._width = len(line)
        print(line, end="\r", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr, flush=True)


class Watchdog:
    """Prints every thread's stack and exits with status 1, unless it is fed in time.

    It is a C thread, so it also ends a step that hangs while holding the interpreter's lock.
    """

    def __init__(self, seconds: float | None, group: Group) -> None:
        self._seconds, self._group = seconds, group

    def feed(self, slack_seconds: float) -> None:
        if self._seconds is not None:
            # The group goes first, as it can tell the process that hangs from those that wait.
            slack_seconds += self._group.wait_at_most(self._seconds)
            faulthandler.dump_traceback_later(self._seconds + slack_seconds, file=2, exit=True)

    def stop(self) -> None:
        if self._seconds is not None:
            self._group.wait_at_most(None)
            faulthandler.cancel_dump_traceback_later()


class Heartbeat:
    def __init__(self, options: Options, topology: Topology, run_log: RunLog) -> None:
        self._topology, self._log, self._shows = topology, run_log, options.progress
        self._watchdog = Watchdog(options.watchdog, topology.world)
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
