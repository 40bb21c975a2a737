"""`--nproc`: torchrun's agent, run in this process, with surefoot's rules for restarting.

By itself torchrun ignores SIGUSR1, kills its workers 30 seconds after a SIGTERM even if they are
saving, restarts them after a deliberate stop, and turns every exit status into 1.
"""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from surefoot.cli.worker import GAVE_UP
from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.status import status
from surefoot.group import launched_size

MOST_IDLE_RESTARTS = 3
"""How many restarts in a row may end without a new checkpoint."""
_STOP_GRACE_SECONDS = 60.0
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class _Ended(Exception):
    """Carries the exit status out of the agent's loop."""


def launch(nproc: int, argv: list[str]) -> int:
    """Run `surefoot *argv` on `nproc` processes, and return the exit status of the whole."""
    if launched_size() > 1:
        raise SurefootError("--nproc starts torchrun itself. Under torchrun, leave it out.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # The agent takes over every signal in this list, which may not be empty.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
    logging.disable(logging.ERROR)  # the agent's account of a deliberate stop reads as a crash
    with tempfile.TemporaryDirectory(prefix="surefoot-") as scratch:
        # The agent meets itself through a file, so that it opens no port.
        meeting = RendezvousParameters(
            "c10d", f"{scratch}/store", "surefoot", 1, 1, "127.0.0.1", store_type="file"
        )
        spec = WorkerSpec(
            role="surefoot",
            local_world_size=nproc,
            entrypoint=sys.executable,
            args=("-u", "-m", "surefoot.cli.worker", *argv),
            rdzv_handler=get_rendezvous_handler(meeting),
            max_restarts=2**30,
            monitor_interval=0.05,
            local_addr="127.0.0.1",
        )
        os.environ["SUREFOOT_LAUNCHER"] = str(os.getpid())
        agent = _Agent(spec, scratch, lambda: _progress(argv), fresh="--fresh" in argv)
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, agent.forward)
        try:
            agent.run(spec.role)
        except _Ended as ended:
            return ended.args[0]
        except SignalException as quit_now:
            return 128 + quit_now.sigval
        finally:
            spec.rdzv_handler.shutdown()
    return 1


class _Agent(LocalElasticAgent):
    def __init__(
        self, spec: WorkerSpec, scratch: str, progress: Callable[[], object], *, fresh: bool
    ) -> None:
        super().__init__(spec, logs_specs=DefaultLogsSpecs(log_dir=scratch))
        self._progress, self._reached = progress, progress()
        self._idle_restarts = 0
        self._awaits_fresh = fresh
        self._signal = 0
        self._unsent: list[int] = []
        self._deadline: float | None = None

    def forward(self, number: int, frame: object) -> None:
        self._signal = self._signal or number
        self._unsent.append(signal.SIGTERM if number == signal.SIGHUP else number)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        context: Any = self._pcontext
        processes = [handler.proc for handler in context.subprocess_handlers.values()]
        while self._unsent:
            number = self._unsent.pop(0)
            for process in processes:
                process.send_signal(number)
        statuses = [process.poll() for process in processes]
        if None in statuses and not self._waited_enough(statuses):
            return RunResult(state=WorkerState.HEALTHY)
        for process in processes:
            # A SIGTERM would ask for a save, which cannot be made without the missing process.
            if process.returncode != 0:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._deadline = None
        ending = exit_status(statuses, self._signal)
        if ending is None and self._may_restart(statuses):
            return RunResult(state=WorkerState.FAILED)
        raise _Ended(1 if ending is None else ending)

    def _waited_enough(self, statuses: list[int | None]) -> bool:
        """After a deliberate stop the others may still be closing logs, or saying why."""
        if not any(statuses):
            return False
        if statuses[0] in (2, GAVE_UP) or any(each and each < 0 for each in statuses):
            return True
        grace = 2.0 if 1 in statuses else _STOP_GRACE_SECONDS
        self._deadline = min(self._deadline or float("inf"), time.monotonic() + grace)
        return time.monotonic() >= self._deadline

    def _may_restart(self, statuses: list[int | None]) -> bool:
        reached = self._progress()
        self._idle_restarts = self._idle_restarts + 1 if reached == self._reached else 1
        self._awaits_fresh &= reached == self._reached
        # Workers ignore --fresh once the restart count is above 0, and would resume the old run.
        self._remaining_restarts += self._awaits_fresh
        self._reached = reached
        again = self._idle_restarts <= MOST_IDLE_RESTARTS
        then = f"Giving up, as {MOST_IDLE_RESTARTS} restarts in a row saved nothing new."
        then = "Restarting from the newest checkpoint." if again else then
        print(f"surefoot: {_what_failed(statuses)}. {then}", file=sys.stderr, flush=True)
        return again


def exit_status(statuses: list[int | None], received: int) -> int | None:
    """The job's exit status, or None to restart it. Workers that were killed here have None."""
    if all(each == 0 for each in statuses):
        return 0
    for each in statuses:
        if each is not None and each > 1:
            return 1 if each == GAVE_UP else each
    if received:
        return 128 + received
    # Before the run starts and after it ends, a request to stop finds no handler.
    return next((128 - each for each in statuses if each and -each in _FORWARDED), None)


def _what_failed(statuses: list[int | None]) -> str:
    for rank, each in enumerate(statuses):
        if each is not None and each < 0:
            return f"rank {rank} was ended by signal {-each} ({signal.strsignal(-each)})"
    ranks = [str(rank) for rank, each in enumerate(statuses) if each]
    stuck = [str(rank) for rank, each in enumerate(statuses) if each is None]
    failed = f"rank {', '.join(ranks)} failed"
    return f"{failed}, and rank {', '.join(stuck)} was stopped" if stuck else failed


def _progress(argv: list[str]) -> object:
    """A value that changes whenever the run saves a checkpoint."""
    with contextlib.suppress(SurefootError, ValueError):
        found = status(os.path.expanduser(argv[argv.index("--out") + 1]))
        runs = [run for run in found.get("stages") or [found] if run.get("state") != "waiting"]
        # With its id: a run that started afresh may reach the very step that the old one had.
        return [
            (run["step"], (RunFolder(run["folder"]).read_info() or {}).get("id")) for run in runs
        ]
    return None
