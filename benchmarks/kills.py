"""The share of the clock kept on `lm` with two processes, one of which is killed every 10 seconds.

That share is the steps gained from one kill to the next, over those that the same job takes in
10 seconds while it runs. Run as a module, this file is one process of one contestant.
"""

import contextlib
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import loops, peers, workloads
from benchmarks.figures import Figure
from benchmarks.harness import Setup, keep_freed_memory

_PERIOD_SECONDS = 10
_PROCESSES = 2
# Near the best by Young and Daly's rule for those that can only go back to the disk.
_SAVE_EVERY = 25
# torchrun and torchft listen on every interface, so they get a network with nothing else in it.
_ALONE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_TORCHRUN = [
    *(*_ALONE, "env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable),
    *("-m", "torch.distributed.run", f"--nproc-per-node={_PROCESSES}", "--max-restarts=1000"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29500", "--local-addr=127.0.0.1"),
    "--shutdown-timeout=0",  # or it would wait for the survivor, which cannot save alone
]
_LAUNCHERS = {
    "surefoot run": [sys.executable, "-m", "surefoot", "run", f"--nproc={_PROCESSES}"],
    "surefoot under torchrun": _TORCHRUN,
    "Lightning under torchrun": _TORCHRUN,
    "torchft": [*_ALONE, sys.executable, "-m", "benchmarks.torchft_job"],
}
_PEERS = {"Lightning under torchrun": "lightning", "torchft": "torchft"}


class Began(NamedTuple):
    """A step, as the first process began it."""

    process: int
    step: float
    time: float


def measure(setup: Setup) -> list[Figure]:
    names = [name for name in _LAUNCHERS if name not in _PEERS or setup.has_peer(_PEERS[name])]
    if not (shutil.which("unshare") and subprocess.run([*_ALONE, "true"]).returncode == 0):
        print("The peers are left out, as no network namespace can be made for them.", flush=True)
        names = names[:1]
    figures = []
    for name in names:
        steps, kills = _kill_repeatedly(name, setup.new_folder(), setup.size(10, 2))
        pairs = list(itertools.pairwise(steps))
        pace = statistics.mean(
            b.time - a.time for a, b in pairs if (b.process, b.step) == (a.process, a.step + 1)
        )
        reached = [next(s.step for s in reversed(steps) if s.time <= kill) for kill in kills]
        shares = [
            100 * (after - before) * pace / (ended - began)
            for (before, after), (began, ended) in zip(
                itertools.pairwise(reached), itertools.pairwise(kills), strict=True
            )
        ]
        figures.append(Figure(f"{name}: clock kept", shares, "%"))
        figures.append(Figure(f"{name}: a step", [pace * 1e3], " ms"))
        gaps = (
            [b.time - a.time for a, b in pairs if began < b.time <= ended]
            for began, ended in itertools.pairwise(kills)
        )
        if pauses := [max(each) for each in gaps if each]:
            figures.append(Figure(f"{name}: from step to step across a kill", pauses, " s"))
    return figures


def _kill_repeatedly(name: str, folder: Path, count: int) -> tuple[list[Began], list[float]]:
    """Returns the steps, and the times of the kills."""
    command = [*_LAUNCHERS[name], "-m", "benchmarks.kills", name, str(folder)]
    with open(folder / "output", "w") as output:
        job = psutil.Popen(command, stdout=output, stderr=output)

    def require_running() -> None:
        if job.poll() is not None:
            raise RuntimeError(f"{name} has ended:\n{(folder / 'output').read_text()}")

    kills = []
    try:
        while len(_steps(folder)) < 2 * _SAVE_EVERY:
            require_running()
            time.sleep(0.2)
        first = time.time()
        for number in range(count):
            time.sleep(max(0, first + number * _PERIOD_SECONDS - time.time()))
            require_running()
            kills.append(time.time())
            ranks = {int(path.read_text()) for path in folder.glob("rank-*")}
            family = [each for each in job.children(recursive=True) if each.pid in ranks]
            if victims := family or job.children():  # else they are still importing
                victims[number % len(victims)].send_signal(signal.SIGKILL)
    finally:
        for process in [job, *(job.children(recursive=True) if job.poll() is None else ())]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
    return _steps(folder), kills


def _steps(folder: Path) -> list[Began]:
    path = folder / "steps"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else ())
    return [Began(int(process), float(step), float(when)) for process, step, when in lines]


def _compete(name: str, folder: Path) -> None:
    keep_freed_memory()
    rank, workload = os.environ["RANK"], workloads.lm()
    (folder / f"rank-{rank}").write_text(str(os.getpid()))
    steps = os.open(folder / "steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(step: float) -> None:
        os.write(steps, f"{os.getpid()} {step} {time.time()}\n".encode())

    def began(step: int) -> None:
        if rank == "0":
            note(step)

    if name == "torchft":
        from benchmarks import torchft_job

        torchft_job.train(workload, note)
    if name.startswith("Lightning"):
        peers.hide((*peers.UNUSED, "transformers"))
        numbers = itertools.count(peers.newest_checkpoint(folder)[0])
        counted = workload.ticking(lambda: began(next(numbers)))
        peers.lightning(counted, folder, _SAVE_EVERY, devices=_PROCESSES, strategy="ddp")
        return
    whole = replace(
        workload,
        batch_size=workload.batch_size * _PROCESSES,
        loss=lambda model, batch, info: began(info.step) or workload.loss(model, batch),
    )
    saving = {} if name == "surefoot run" else {"save_every": _SAVE_EVERY}
    loops.trainer(whole, folder, progress=False, **saving)


if __name__ == "__main__":
    _compete(sys.argv[1], Path(sys.argv[2]))
