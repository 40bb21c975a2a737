"""What a save of 1 GB of weights and AdamW moments costs."""

import json
import math
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import surefoot
from benchmarks import async_save, workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, in_fork, pin, rotated, timed
from benchmarks.loops import ENDLESS

Seconds = dict[str, list[float]]

_QUIET_STEPS = 3
_AT_ONCE = "Run, with no passes before the update"


def measure(setup: Setup) -> list[Figure]:
    workload = workloads.stack(*setup.size((20, 2048), (2, 256)))
    peers = list(async_save.SETTINGS) if setup.peers else []
    rounds = setup.size(9, 1)
    idle = in_fork(_under_run, setup, workload, _OwnLoop.while_idle, rounds)
    busy = in_fork(_under_run, setup, workload, _OwnLoop.while_training, rounds, peers)
    alone = in_fork(_on_one_core, setup, workload, setup.size(5, 1), peers)
    writing_steps = math.ceil(1.5 * median(idle["durable"]) / median(busy["step"]))
    lent = in_fork(_under_trainer, setup, workload, 1 + writing_steps + _QUIET_STEPS, rounds)
    busy |= {"Trainer": lent["blocked"], "Trainer lost": lent["lost"]}

    figures = [milliseconds(name, idle[name]) for name in ("copy", "torch.save", "write and fsync")]
    figures += [
        milliseconds("a training step", busy["step"]),
        *(milliseconds(f"blocked: {name}", busy[name]) for name in ("Run", "Trainer", *peers)),
        milliseconds(f"blocked: {_AT_ONCE}", idle["Run"]),
        ratio("blocked: Run over a copy", busy["Run"], busy["copy"]),
        ratio("blocked: Trainer over a copy", lent["blocked"], lent["copy"]),
        ratio(f"blocked: {_AT_ONCE}, over a copy", idle["Run"], idle["copy"]),
        ratio(f"blocked: {_AT_ONCE}, over torch.save", idle["Run"], idle["torch.save"]),
    ]
    for ours in ("Run", "Trainer"):
        figures += [ratio(f"blocked: {ours} over torch.save", busy[ours], idle["torch.save"])]
        figures += [ratio(f"blocked: {ours} over {n}", busy[ours], busy[n]) for n in peers]
    return [
        *figures,
        ratio("to durable, over write and fsync", idle["durable"], idle["write and fsync"]),
        *(milliseconds(f"time lost: {n}", busy[f"{n} lost"]) for n in ("Run", "Trainer", *peers)),
        *(milliseconds(f"one core, blocked: {n}", alone[n]) for n in ("Run", *peers)),
        *(milliseconds(f"one core, time lost: {n}", alone[f"{n} lost"]) for n in ("Run", *peers)),
    ]


def _saver() -> threading.Thread | None:
    return next((each for each in threading.enumerate() if each.name == "surefoot-save"), None)


def _wait_for_saver() -> None:
    if thread := _saver():
        thread.join()


def _copier(tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    """One plain memory copy, into buffers that are already mapped."""
    buffers = [tensor.detach().clone() for tensor in tensors]
    return lambda: [b.copy_(t.detach()) for b, t in zip(buffers, tensors, strict=True)]


def _tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [*optimizer.state, *(t for state in optimizer.state.values() for t in state.values())]


class _OwnLoop:
    """One model and optimizer, which every way of saving takes turns on.

    Asking `steps` for the next one is what makes `Run` save. The first round is left out of the
    figures, as it allocates each side's buffers.
    """

    def __init__(self, setup: Setup, workload: workloads.Workload) -> None:
        self.model, self.optimizer = workload.build()
        self.folder = setup.new_folder()
        self._workload = workload
        self.train()
        self._copy = _copier(_tensors(self.optimizer))

    def train(self) -> None:
        batch = self._workload.data[: self._workload.batch_size]
        self._workload.step(self.model, self.optimizer, batch)

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def while_idle(self, steps: Iterator[int], rounds: int) -> Seconds:
        """Nothing trains here, so there is nothing for a copy to hide behind."""
        seconds: Seconds = defaultdict(list)
        file, tensors = self.folder / "file", self._copy()

        def write() -> None:
            with file.open("wb", buffering=0) as out:
                for tensor in tensors:
                    out.write(tensor.numpy().data)
                os.fsync(out.fileno())

        ways = {
            "Run": lambda: (next(steps), self.optimizer.step()),  # with no gradient, it only waits
            "copy": self._copy,
            "torch.save": lambda: torch.save(self.state(), file),
            "write and fsync": write,
        }
        for number in range(1 + rounds):
            for name in rotated(list(ways), number):
                seconds[name].append(timed(ways[name]))
                _wait_for_saver()
                file.unlink(missing_ok=True)
                os.sync()
            events = map(json.loads, (self.folder / "run/events.jsonl").read_text().splitlines())
            saved = [event for event in events if event["event"] == "checkpoint"][-1]
            seconds["durable"].append(saved["seconds"])
        return {name: values[1:] for name, values in seconds.items()}

    def while_training(self, steps: Iterator[int], rounds: int, peers: list[str]) -> Seconds:
        """Train until each save is done, and compare with steps that had the machine alone.

        A save blocks while it starts, and while the next update waits for its copy.
        """
        seconds: Seconds = defaultdict(list)
        path, clock = self.folder / "distributed", []

        def ours() -> Callable[[], bool]:
            next(steps)
            return lambda: _saver() is None

        ways = {"Run": ours}
        register_optimizer_step_pre_hook(lambda *_: clock.append(perf_counter()))  # runs first
        for name in peers:
            peer = async_save.AsyncSave(name, self.state, path)
            self.optimizer.register_step_pre_hook(peer.before_update)
            ways[name] = peer.start
        self.optimizer.register_step_pre_hook(lambda *_: clock.append(perf_counter()))
        for number in range(1 + rounds):
            seconds["copy"].append(timed(self._copy))
            for name in rotated(list(ways), number):
                step = median(timed(self.train) for _ in range(_QUIET_STEPS))
                clock[:], count = [perf_counter()], 0
                done = ways[name]()
                clock.append(perf_counter())
                while not (count and done()):
                    self.train()
                    count += 1
                seconds[f"{name} lost"].append(perf_counter() - clock[0] - count * step)
                seconds[name].append(clock[1] - clock[0] + clock[3] - clock[2])
                shutil.rmtree(path, ignore_errors=True)
                os.sync()
            seconds["step"].append(step)
        return {name: values[1:] for name, values in seconds.items()}


def _under_run(
    setup: Setup, workload: workloads.Workload, measure: Callable[..., Seconds], *arguments: Any
) -> Seconds:
    loop = _OwnLoop(setup, workload)
    state = {"model": loop.model, "optimizer": loop.optimizer}
    with (
        async_save.process_group(),
        surefoot.Run(loop.folder / "run", state, save_every=1, keep=1) as run,
    ):
        steps = run.steps(ENDLESS)
        next(steps)
        seconds = measure(loop, steps, *arguments)
        run.stop()
        next(steps, None)
    shutil.rmtree(loop.folder)
    return seconds


def _on_one_core(setup: Setup, workload: workloads.Workload, *arguments: Any) -> Seconds:
    """As when training takes every core: whatever a save does is then taken from training."""
    pin()
    return _under_run(setup, workload, _OwnLoop.while_training, *arguments)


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


def _under_trainer(setup: Setup, workload: workloads.Workload, cycle: int, rounds: int) -> Seconds:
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
    ).fit(workload.data, steps=cycle * (rounds + 2))
    seconds: Seconds = {"blocked": [], "lost": [], "copy": watch.copies[1:-1]}
    for first in range(2 * cycle, len(watch.steps), cycle):
        steps, between = watch.steps[first : first + cycle], watch.between[first : first + cycle]
        seconds["blocked"].append(between[0] - median(between[-_QUIET_STEPS:]))
        seconds["lost"].append(sum(steps) - cycle * median(steps[-_QUIET_STEPS:]))
    return seconds
