"""Peers of a swarm as forks of the test process, and faults that a test can order in them."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil
import torch

import surefoot
from support.command import Command
from support.processes import Child
from support.training import Augmented, cross_entropy, trainer
from surefoot.folder.folder import RunFolder

TINY = ("objective=masked", "width=16", "heads=2", "layers=1", "context=16", "valid_tokens=512")
FOR_EVER = 10**6


class Peers:
    def __init__(self, root):
        self.root, self._children = root, []

    def fork(self, target, *args, **kwargs):
        self._children.append(Child(target, *args, **kwargs))
        return self._children[-1]

    def command(self, *words):
        self._children.append(Command(*words))
        return self._children[-1]

    def train(self, name, *, options=None, **swarm):
        """A small job that runs until it is stopped. `swarm` are the strategy's options."""
        return self.fork(job, self.root / name, swarm, **(options or {}))

    def until(self, condition, seconds=240):
        """Wait for a true value, and return it. A peer that fails ends the wait."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            failed = [child for child in self._children if child.status is None and child.poll()]
            assert not [child for child in failed if child.status != -signal.SIGKILL], [
                getattr(child, "end", child.poll)() for child in failed
            ]
            assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
            time.sleep(0.1)
        return value

    def log(self, name):
        folder = RunFolder(self.root / name)
        return list(folder.metrics.read()) if (self.root / name / "run.json").exists() else []

    def events(self, name, kind):
        if not (self.root / name / "run.json").exists():
            return []
        return [each for each in RunFolder(self.root / name).events.read() if each["event"] == kind]

    def step(self, name):
        return max((line["step"] for line in self.log(name)), default=0)

    def address(self, name, start=0):
        return self.until(lambda: self.events(name, "swarm")[start:])[0]["addresses"][0]

    def together(self, *names, steps=2):
        """Wait for new steps that exactly these peers took together."""
        before = max(map(self.step, names))

        def shared(name):
            lines = (line for line in self.log(name) if line.get("swarm/peers") == len(names))
            return {line["step"] for line in lines if line["step"] > before}

        self.until(lambda: len(set.intersection(*map(shared, names))) >= steps)

    def order(self, name, fault):
        (self.root / f"{name}.{fault}").touch()

    def end(self):
        for child in self._children:
            child.kill()


def job(folder, swarm, *, steps=FOR_EVER, loss_fn=None, **options):
    def ordered(fault):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{folder}.{fault}").unlink()
            return True

    def faulty(model, batch):
        time.sleep(0.05)  # a swarm of one would otherwise take a whole core
        first = next(model.parameters())
        if ordered("weights"):
            first.data[0] = float("nan")
        loss = cross_entropy(model, batch)
        if ordered("gradient"):
            loss = loss + (first - first.detach()).sum().sqrt()
        if ordered("moments"):
            optimizers[0].state[first]["exp_avg"][0] = float("nan")
        return loss

    def optimizer(parameters):
        optimizers.append(torch.optim.AdamW(parameters, lr=0.01, eps=1e-4))
        return optimizers[0]

    optimizers = []
    strategy = {"name": "swarm", "matchmaking": 3, **swarm}
    options = {"optimizer": optimizer, "save_every": 5, **options}
    trainer(folder, loss_fn or faulty, strategy=strategy, **options).fit(Augmented(48), steps=steps)


def family(child):
    return psutil.Process(child.pid).children(recursive=True)


def running(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


def printed(command):
    """What a running command has written to stderr."""
    return os.pread(command._outputs[1].fileno(), 1 << 20, 0).decode()


def distance(*folders):
    """The largest difference between the newest weights of runs."""
    first, *others = (surefoot.load_weights(folder) for folder in folders)
    keys = [key for key, value in first.items() if value.is_floating_point()]
    return max(float((other[key] - first[key]).abs().max()) for other in others for key in keys)
