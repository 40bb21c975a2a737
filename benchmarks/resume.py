"""Time from opening a run to its first batch, late in the run and early."""

import contextlib
from pathlib import Path
from time import perf_counter

import surefoot
from benchmarks import workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, bytes_read, rotated
from benchmarks.loops import ENDLESS
from benchmarks.workloads import Workload


class _Crash(Exception):
    pass


def measure(setup: Setup) -> list[Figure]:
    # Both steps lie in the first epoch, so replaying the batches would show.
    workload = workloads.mlp(by_sample=True, samples=10**7)
    early, late = 10, setup.size(100_000, 100)
    folders = {step: setup.new_folder() for step in (early, late)}
    for step, folder in folders.items():
        leave_at(workload, folder, step)
    seconds: dict[int, list[float]] = {early: [], late: []}
    read: dict[int, int] = {}
    for number in range(setup.size(101, 2)):
        for step in rotated([early, late], number):
            before = bytes_read()
            seconds[step].append(first_batch(workload, folders[step], step))
            read[step] = bytes_read() - before
    return [
        milliseconds(f"from step {early}", seconds[early]),
        ratio(f"from step {late:,}", seconds[late], seconds[early]),
        Figure("its metrics log", [(folders[late] / "metrics.jsonl").stat().st_size / 1e3], " kB"),
        Figure("all that it reads", [read[late] / 1e3], " kB"),
    ]


def leave_at(workload: Workload, folder: Path, step: int) -> None:
    """Leave a run that crashed just after saving `step`. To save time only the first trains."""
    model, optimizer = workload.build()
    run = surefoot.Run(folder, {"model": model, "optimizer": optimizer}, save_every=step)
    with contextlib.suppress(_Crash), run:
        for batch in run.batches(workload.data, workload.batch_size, steps=ENDLESS):
            if run.step == 0:
                workload.step(model, optimizer, batch)
            if run.step == step:
                raise _Crash
            run.log(loss=1 / (run.step + 3))


def first_batch(workload: Workload, folder: Path, step: int) -> float:
    model, optimizer = workload.build()
    began = perf_counter()
    run = surefoot.Run(folder, {"model": model, "optimizer": optimizer})
    with contextlib.suppress(_Crash), run:
        for _ in run.batches(workload.data, workload.batch_size, steps=ENDLESS):
            seconds = perf_counter() - began
            assert run.step == step
            raise _Crash
    return seconds
