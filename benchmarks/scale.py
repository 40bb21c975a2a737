"""Time and memory at ten times the steps, tensors and samples."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import surefoot
from benchmarks import workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Peak, Setup, in_fork, rotated

Job = Callable[[int, Path], Callable[[], None]]
"""Builds a job of some size, and returns the part of it to measure."""


def measure(setup: Setup) -> list[Figure]:
    figures = []
    for unit, job, size in (
        ("steps", _steps, setup.size(5_000, 5)),
        ("tensors", _tensors, setup.size(600, 6)),
        ("samples", _samples, setup.size(10**7, 1000)),
    ):
        seconds: dict[int, list[float]] = {size: [], 10 * size: []}
        megabytes: dict[int, list[float]] = {size: [], 10 * size: []}
        for number in range(setup.size(3, 1)):
            for each in rotated(list(seconds), number):
                took, peak = in_fork(_cost, job, each, setup.new_folder())
                seconds[each].append(took)
                megabytes[each].append(peak / 1e6)
        figures += [
            milliseconds(f"{size:,} {unit}: time", seconds[size]),
            ratio(f"{10 * size:,} {unit}: time", seconds[10 * size], seconds[size]),
            *(Figure(f"{n:,} {unit}: memory", peaks, " MB") for n, peaks in megabytes.items()),
        ]
    return figures


def _cost(job: Job, size: int, folder: Path) -> tuple[float, int]:
    job(64, folder / "warm-up")()
    work = job(size, folder / "run")
    peak, began = Peak(), perf_counter()
    work()
    return perf_counter() - began, peak.bytes


def _logging(workload: workloads.Workload, folder: Path, steps: int) -> Callable[[], None]:
    """A loop that loads, logs and saves, and does not train: all of its cost is surefoot's."""
    model = workload.model()

    def work() -> None:
        with surefoot.Run(folder, {"model": model}, save_every=1000) as run:
            for _ in run.batches(workload.data, workload.batch_size, steps=steps):
                run.log(loss=1 / (run.step + 3))

    return work


def _steps(steps: int, folder: Path) -> Callable[[], None]:
    return _logging(workloads.mlp(by_sample=False), folder, steps)


def _samples(samples: int, folder: Path) -> Callable[[], None]:
    return _logging(workloads.mlp(by_sample=True, samples=samples), folder, min(1000, samples))


def _tensors(tensors: int, folder: Path) -> Callable[[], None]:
    """Start, save and resume. Each layer has a weight, two moments and a count of steps."""
    workload = workloads.stack(tensors // 4, 8)
    model, optimizer = workload.build()
    workload.step(model, optimizer, workload.data[:2])

    def work() -> None:
        for steps in (1, 2):
            with surefoot.Run(folder, {"model": model, "optimizer": optimizer}) as run:
                for _ in run.steps(steps):
                    pass

    return work
