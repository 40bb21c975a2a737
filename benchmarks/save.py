"""What a save of 1 GB of weights and AdamW moments costs."""

import json
import math
import os
import shutil
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import async_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.optim.optimizer import register_optimizer_step_pre_hook

import surefoot
from benchmarks import workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, in_fork, rotated, timed
from benchmarks.loops import ENDLESS

Seconds = dict[str, list[float]]

_STAGED = "async_save with reused buffers"
_THREADED = "async_save copying in a thread"
_QUIET_STEPS = 3


def measure(setup: Setup) -> list[Figure]:
    workload = workloads.stack(*setup.size((20, 2048), (2, 64)))
    idle, busy = in_fork(_under_run, setup, workload)
    writing_steps = math.ceil(1.5 * median(idle["durable"]) / median(busy["step"]))
    lent = in_fork(_under_trainer, setup, workload, 1 + writing_steps + _QUIET_STEPS)
    figures = [milliseconds(name, idle[name]) for name in ("copy", "torch.save", "write and fsync")]
    figures += [
        milliseconds("a training step", busy["step"]),
        milliseconds("blocked: Run", idle["Run"]),
        milliseconds("blocked: Trainer", lent["blocked"]),
        *(milliseconds(f"blocked: {name}", busy[name]) for name in (_STAGED, _THREADED)),
        ratio("blocked: Run over a copy", idle["Run"], idle["copy"], 1.2),
        ratio("blocked: Trainer over a copy", lent["blocked"], lent["copy"], 1.2),
        ratio("blocked: Run over torch.save", idle["Run"], idle["torch.save"], 0.2),
        ratio("blocked: Trainer over torch.save", lent["blocked"], idle["torch.save"], 0.2),
    ]
    for name in (_STAGED, _THREADED):
        figures += [
            ratio(f"blocked: Run over {name}", busy["Run"], busy[name], 1.0),
            ratio(f"blocked: Trainer over {name}", lent["blocked"], busy[name], 1.0),
        ]
    return [
        *figures,
        ratio("to durable, over write and fsync", idle["durable"], idle["write and fsync"], 1.2),
        milliseconds("training time lost: Trainer", lent["lost"]),
        *(
            milliseconds(f"training time lost: {name}", busy[f"{name} lost"])
            for name in ("Run", _STAGED, _THREADED)
        ),
    ]


def _rounds(setup: Setup) -> int:
    """The first is left out of the figures, as it allocates each side's buffers."""
    return 1 + setup.size(6, 1)


def _saver() -> threading.Thread | None:
    return next((each for each in threading.enumerate() if each.name == "surefoot-save"), None)


def _wait_for_saver() -> None:
    if thread := _saver():
        thread.join()


def _copier(tensors: list[Tensor]) -> Callable[[], object]:
    """One plain memory copy, into buffers that are already mapped."""
    buffers = [tensor.detach().clone() for tensor in tensors]
    return lambda: [b.copy_(t.detach()) for b, t in zip(buffers, tensors, strict=True)]


def _tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [*optimizer.state, *(t for state in optimizer.state.values() for t in state.values())]


class _OwnLoop:
    """One model and optimizer, which every way of saving takes turns on."""

    def __init__(self, setup: Setup, workload: workloads.Workload) -> None:
        self.model, self.optimizer = workload.build()
        self.folder = setup.new_folder()
        self._workload = workload
        self.train()

    def train(self) -> None:
        batch = self._workload.data[: self._workload.batch_size]
        self._workload.step(self.model, self.optimizer, batch)

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def while_idle(self, steps: Iterator[int], rounds: int) -> Seconds:
        """Nothing trains here. Asking `steps` for the next one is what makes `Run` save."""
        seconds: Seconds = defaultdict(list)
        file, tensors = self.folder / "file", _tensors(self.optimizer)

        def write() -> None:
            with file.open("wb", buffering=0) as out:
                for tensor in tensors:
                    out.write(tensor.detach().numpy().data)
                os.fsync(out.fileno())

        ways = {
            "Run": lambda: next(steps),
            "copy": _copier(tensors),
            "torch.save": lambda: torch.save(self.state(), file),
            "write and fsync": write,
        }
        for number in range(rounds):
            for name in rotated(list(ways), number):
                seconds[name].append(timed(ways[name]))
                _wait_for_saver()
                file.unlink(missing_ok=True)
                os.sync()
            events = map(json.loads, (self.folder / "run/events.jsonl").read_text().splitlines())
            saved = [event for event in events if event["event"] == "checkpoint"][-1]
            in_background = saved["seconds"] - saved["blocked_seconds"]
            seconds["durable"].append(seconds["Run"][-1] + in_background)
        return {name: values[1:] for name, values in seconds.items()}

    def while_training(self, steps: Iterator[int], rounds: int) -> Seconds:
        """Train until each save is done, and compare with steps that had the machine alone."""
        seconds: Seconds = defaultdict(list)
        copying: list[Future] = []
        waits: list[float] = []

        def before_update(*_: object) -> None:
            while copying:
                waits.append(timed(copying.pop().result))

        def ours() -> Callable[[], bool]:
            next(steps)
            return lambda: _saver() is None

        def theirs(*, threaded: bool) -> Callable[[], Callable[[], bool]]:
            stager = DefaultStager(StagingOptions(False, False, threaded, False))

            def start() -> Callable[[], bool]:
                path = self.folder / "distributed"
                saving = async_save(
                    self.state(), checkpoint_id=path, async_stager=stager, no_dist=True
                )
                if threaded:
                    copying.append(saving.staging_completion)
                    saving = saving.upload_completion
                return lambda: saving.done() and saving.result() is not None

            return start

        self.optimizer.register_step_pre_hook(before_update)
        ways = {"Run": ours, _STAGED: theirs(threaded=False), _THREADED: theirs(threaded=True)}
        for number in range(rounds):
            step = median(timed(self.train) for _ in range(_QUIET_STEPS))
            seconds["step"].append(step)
            for name in rotated(list(ways), number):
                began = perf_counter()
                done = ways[name]()
                waits[:], count = [perf_counter() - began], 0
                while not (count and done()):
                    self.train()
                    count += 1
                seconds[f"{name} lost"].append(perf_counter() - began - count * step)
                seconds[name].append(sum(waits))
                shutil.rmtree(self.folder / "distributed", ignore_errors=True)
                os.sync()
        return {name: values[1:] for name, values in seconds.items()}


def _under_run(setup: Setup, workload: workloads.Workload) -> tuple[Seconds, Seconds]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    loop = _OwnLoop(setup, workload)
    state = {"model": loop.model, "optimizer": loop.optimizer}
    with surefoot.Run(loop.folder / "run", state, save_every=1, keep=1) as run:
        steps = run.steps(ENDLESS)
        next(steps)
        results = loop.while_idle(steps, _rounds(setup)), loop.while_training(steps, _rounds(setup))
        run.stop()
        next(steps, None)
    shutil.rmtree(loop.folder)
    return results


class _Stopwatch:
    """Times a Trainer from outside, over cycles of steps that each begin with a save."""

    def __init__(self, cycle: int) -> None:
        self.steps: list[float] = []
        self.between: list[float] = []  # outside the forward pass, backward pass and update
        self.copies: list[float] = []
        self._cycle = cycle
        self._copy: Callable[[], object] | None = None
        self._ended = perf_counter()

    def forward_begins(self) -> None:
        self._before = perf_counter() - self._ended

    def gradient_arrives(self, *_: object) -> None:
        self._arrived = perf_counter()

    def update_begins(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.between.append(self._before + perf_counter() - self._arrived)
        self._optimizer = optimizer

    def after_step(self, trainer: surefoot.Trainer, values: object) -> None:
        self.steps.append(perf_counter() - self._ended)
        if trainer.step % self._cycle == 0:
            _wait_for_saver()
            self._copy = self._copy or _copier(_tensors(self._optimizer))
            self.copies.append(timed(self._copy))
        self._ended = perf_counter()


def _under_trainer(setup: Setup, workload: workloads.Workload, cycle: int) -> Seconds:
    watch, model = _Stopwatch(cycle), workload.model()
    next(model.parameters()).register_post_accumulate_grad_hook(watch.gradient_arrives)
    register_optimizer_step_pre_hook(watch.update_begins)
    folder: Path = setup.new_folder()
    surefoot.Trainer(
        folder,
        model,
        workload.ticking(watch.forward_begins).loss,
        optimizer={"name": "AdamW", "lr": 1e-6},
        batch_size=workload.batch_size,
        callbacks=[watch],
        save_every=cycle,
        keep=1,
    ).fit(workload.data, steps=cycle * (_rounds(setup) + 1))
    seconds: Seconds = {"blocked": [], "lost": [], "copy": watch.copies[1:-1]}
    for first in range(2 * cycle, len(watch.steps), cycle):
        steps, between = watch.steps[first : first + cycle], watch.between[first : first + cycle]
        seconds["blocked"].append(between[0] - median(between[-_QUIET_STEPS:]))
        seconds["lost"].append(sum(steps) - cycle * median(steps[-_QUIET_STEPS:]))
    return seconds
