"""The training process's side: start the followers, restart those that fail, end them."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.trackers.sink import FAILURE, NOTICE, PROGRESS, REWIND, Ending, Order
from surefoot.trackers.spec import Spec

if TYPE_CHECKING:
    from surefoot.folder.folder import RunFolder

log = logging.getLogger("surefoot")

_QUIET_WAIT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 600.0

# A data worker forked while a follower starts would inherit the follower's ends of its pipes.
# Popen, and with it the end of the run, would then wait for as long as that worker lives.
_no_fork = threading.RLock()
os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)


class Trackers:
    """A run's trackers, on its first process. Nothing here raises, and only `close` waits."""

    def __init__(
        self, specs: Sequence[Spec], folder: "RunFolder", run_id: str, settings: Mapping[str, Any]
    ) -> None:
        self._keepers = [_Keeper(spec, _order(spec, folder, run_id, settings)) for spec in specs]

    def rewind(self) -> None:
        """Call at each start and rollback: after metrics.jsonl is cut, before it grows again."""
        for keeper in self._keepers:
            keeper.rewind()

    def close(self, ending: Ending = "finished") -> None:
        """Give each tracker its `wait` to catch up, all at the same time, then end it."""
        keepers, self._keepers = self._keepers, []
        began = time.monotonic()
        try:
            for keeper in keepers:
                keeper.end(ending)
            for keeper in keepers:
                keeper.wait(began)
        finally:
            for keeper in keepers:
                keeper.kill()


def _order(spec: Spec, folder: "RunFolder", run_id: str, settings: Mapping[str, Any]) -> Order:
    home = folder.local_path or Path("surefoot-trackers", run_id)
    return Order(
        tracker=spec.name,
        options=spec.options,
        metrics=os.path.abspath(folder.metrics.path),
        home=os.path.abspath(home),
        run_id=run_id,
        run_name=folder.location.rstrip("/").rpartition("/")[2],
        settings=dict(settings),
    )


class _Keeper:
    """Keeps one follower running, from a thread that otherwise sleeps on its output."""

    def __init__(self, spec: Spec, order: Order) -> None:
        self._spec = spec
        self._order = order
        # Fixed now, so that a restarted follower finds the same files and the same server.
        self._directory = os.getcwd()
        self._environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._ending: Ending | None = None
        self._given_up = False
        self._last_progress = 0.0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep, name=f"{spec.name} tracker", daemon=True)

    def rewind(self) -> None:
        with self._lock:
            self._send(REWIND)
        if self._thread.ident is None:
            try:
                self._thread.start()
            except RuntimeError as error:
                log.warning("The %s tracker cannot start: %s", self._spec.name, error)

    def end(self, ending: Ending) -> None:
        with self._lock:
            self._ending = ending
            self._send(ending)
        self._wake.set()

    def wait(self, began: float) -> None:
        told = False
        while self._thread.is_alive():
            # A finished run has no later start to fill the gap, so it waits while there is
            # progress. Any other may be about to be killed, or restarted.
            since = max(began, self._last_progress) if self._ending == "finished" else began
            left = since + self._spec.wait_seconds - time.monotonic()
            if left <= 0:
                self._warn_behind(f"it used up wait={self._spec.wait_seconds:g} seconds")
                return
            self._thread.join(min(left, _QUIET_WAIT_SECONDS))
            if not told and left > _QUIET_WAIT_SECONDS and self._thread.is_alive():
                log.info("Waiting for the %s tracker to catch up.", self._spec.name)
                told = True

    def kill(self) -> None:
        with self._lock:
            self._given_up = True
            if self._process is not None and self._process.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, message: str) -> None:
        # A follower that is gone starts from the top of the log anyway, and one whose pipe is
        # full has a rewind waiting.
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), f"{message}\n".encode())

    def _keep(self) -> None:
        pause, reported = _FIRST_PAUSE_SECONDS, False
        while True:
            try:
                failure = self._follow()
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            if failure is None or self._given_up:
                return
            if self._ending is not None:
                self._warn_behind(failure)
                return
            log.log(
                logging.DEBUG if reported else logging.WARNING,
                "The %s tracker failed (%s). Training goes on; the tracker is tried again, "
                "and catches up when it works.",
                self._spec.name,
                failure,
            )
            self._wake.wait(pause)
            pause, reported = min(2 * pause, _LONGEST_PAUSE_SECONDS), True

    def _follow(self) -> str | None:
        """Run one follower to its end. Returns why it failed, if it did."""
        # The order goes by file: it may hold a password, and it may not fit in a pipe.
        with tempfile.TemporaryFile() as order:
            order.write(json.dumps(asdict(self._order), default=str).encode())
            order.seek(0)
            with self._lock, _no_fork:
                if self._given_up:
                    return None
                process = self._process = self._spawn(order.fileno())
                if self._ending is not None:
                    self._send(self._ending)
        assert process.stdout is not None
        failure = None
        with process:
            for raw in process.stdout:
                line = raw.decode(errors="replace").rstrip()
                if line == PROGRESS:
                    self._last_progress = time.monotonic()
                elif line.startswith(FAILURE):
                    failure = line.removeprefix(FAILURE)
                level = logging.INFO if line.startswith(NOTICE) else logging.DEBUG
                log.log(level, "%s: %s", self._spec.name, line.removeprefix(NOTICE))
            status = process.wait()
            with self._lock:
                self._process = None
        return None if status == 0 else failure or f"its process ended with status {status}"

    def _spawn(self, order: int) -> "subprocess.Popen[bytes]":
        module = "surefoot.trackers.follower"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(order), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(order,),
            cwd=self._directory,
            env=self._environment,
            # Ctrl-C is for the run, which saves and then ends its trackers in good order.
            start_new_session=True,
        )
        assert process.stdin is not None
        os.set_blocking(process.stdin.fileno(), False)
        return process

    def _warn_behind(self, reason: str) -> None:
        log.warning(
            "The %s tracker is behind (%s). metrics.jsonl has every step: "
            "run the same command again to send the rest.",
            self._spec.name,
            reason,
        )
