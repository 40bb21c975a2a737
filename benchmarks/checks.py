"""What the checks add to a resume, to a save and to other steps, with 1 GB of state."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import surefoot
from benchmarks import loops, workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, in_fork, race, rotated
from benchmarks.loops import ENDLESS
from benchmarks.workloads import Workload
from surefoot.folder.folder import RunFolder
from surefoot.run.lapses import Lapses
from surefoot.run.redo import StepCheck
from surefoot.state.state import State

_SAVE_EVERY = 3


class _Crash(Exception):
    pass


def measure(setup: Setup) -> list[Figure]:
    workload = workloads.stack(*setup.size((20, 2048), (2, 256)))
    clock = time.process_time if setup.cpu_time else time.perf_counter
    folder = setup.new_folder()
    seconds = in_fork(_saves, workload, folder, clock, setup.size(7, 1))
    for number in range(setup.size(9, 1)):
        for checked in rotated([True, False], number):
            seconds[checked].append(in_fork(_resume, workload, folder, clock, checked))

    mlp = workloads.mlp(by_sample=False)
    trains = {"with": loops.run, "without": _run_unchecked, "without again": _run_unchecked}
    full = {"steps": 32, "warm_up": 8, "rounds": 8, "heats": 15}
    steps = race(
        setup,
        {name: loops.contestant(train, mlp) for name, train in trains.items()},
        **setup.size(full, {"steps": 2, "rounds": 2, "heats": 1}),
    )
    return [
        milliseconds("a resume without the checks", seconds[False]),
        ratio("a resume with them", seconds[True], seconds[False]),
        milliseconds("a memory copy", seconds["copy"]),
        ratio("recording the step after a save, over a copy", seconds["record"], seconds["copy"]),
        milliseconds("a step of the MLP without the checks", steps["without"]),
        ratio("the same again", steps["without again"], steps["without"]),
        ratio("a step with them", steps["with"], steps["without"]),
    ]


@contextlib.contextmanager
def _no_checks() -> Iterator[None]:
    def nothing(*_: Any, **__: Any) -> None:
        pass

    with (
        mock.patch.multiple(StepCheck, watch=nothing),
        mock.patch.multiple(Lapses, watch=nothing, begin_step=nothing, end_step=nothing),
        mock.patch.object(State, "mismatches", lambda *_: iter(())),
    ):
        yield


def _run_unchecked(workload: Workload, folder: Path) -> None:
    with _no_checks():
        loops.run(workload, folder)


def _update_one_weight(optimizer: torch.optim.Optimizer) -> None:
    """A step that takes almost no time, so that the checks' share is at its largest."""
    weight = optimizer.param_groups[0]["params"][-1]
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.grad = None


def _saves(
    workload: Workload, folder: Path, clock: Callable[[], float], rounds: int
) -> dict[Any, list[float]]:
    """Times the end of the step after each save. Leaves a run that crashed after such a step."""
    model, optimizer = workload.build()
    workload.step(model, optimizer, next(iter(workload.loader())))
    model.zero_grad()
    tensors = [*optimizer.state, *(t for each in optimizer.state.values() for t in each.values())]
    copies = [tensor.detach().clone() for tensor in tensors]
    state, seconds = {"model": model, "optimizer": optimizer}, defaultdict(list)
    options = {"save_every": _SAVE_EVERY, "keep": 1, "background_save": False, "progress": False}
    with contextlib.suppress(_Crash), surefoot.Run(folder, state, **options) as run:
        ended = 0.0
        for step in run.steps(ENDLESS):
            if step % _SAVE_EVERY == 1 and step > _SAVE_EVERY:
                began = clock()
                for copy, tensor in zip(copies, tensors, strict=True):
                    copy.copy_(tensor.detach())
                seconds["copy"].append(clock() - began)
                seconds["record"].append(began - ended)
                if len(seconds["copy"]) == rounds:
                    raise _Crash
            _update_one_weight(optimizer)
            ended = clock()
    return seconds


def _resume(workload: Workload, folder: Path, clock: Callable[[], float], checked: bool) -> float:
    """From opening the run through two steps, less their own time. The files are in the cache."""
    model, optimizer = workload.build()
    with contextlib.nullcontext() if checked else _no_checks():
        began, training = clock(), 0.0
        run = surefoot.Run(folder, {"model": model, "optimizer": optimizer}, progress=False)
        with contextlib.suppress(_Crash), run:
            for number, _ in enumerate(run.steps(ENDLESS)):
                if number == 2:
                    seconds = clock() - began - 2 * training
                    raise _Crash
                before = clock()
                _update_one_weight(optimizer)
                # The second step is where optimizers are looked at, and that is to be counted.
                training = training or clock() - before
    assert not checked or RunFolder(folder).read_info()["check"]["same"]
    return seconds
