"""A small job with every source of drift in it, and ways to look at the run that it leaves."""

import json
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import surefoot
from support.processes import Child, wait_until
from surefoot.folder.folder import RunFolder


class Augmented(Dataset):
    """Draws from torch, NumPy and `random` for every sample."""

    def __init__(self, size=44, poisoned=()):
        generator = torch.Generator().manual_seed(size)
        self.x = torch.randn(size, 6, generator=generator)
        self.y = (self.x.sum(1) > 0).long()
        self.x[list(poisoned)] = float("nan")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) + float(np.random.rand()) + random.random() - 1
        return self.x[index] + 0.1 * noise, self.y[index]


def noisy_model():
    return nn.Sequential(
        nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 2)
    )


def seeded(build=noisy_model):
    torch.manual_seed(0)
    return build()


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def trainer(folder, loss_fn=cross_entropy, model=noisy_model, **options):
    defaults = {"optimizer": {"name": "AdamW", "lr": 0.01}, "batch_size": 8, "seed": 0}
    return surefoot.Trainer(folder, model, loss_fn, **{**defaults, "progress": False, **options})


class Crash(Exception):
    """Stands for a failure that saves nothing."""


class At:
    """A callback that calls `action(trainer)` when a step is done, before it is saved."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def after_step(self, trainer, values):
        if trainer.step == self.step:
            if self.action is None:
                raise Crash
            self.action(trainer)


def lines(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(folder) / name).read_text().splitlines()]


def logged(folder, key="loss"):
    return [(line["step"], line[key]) for line in lines(folder) if key in line]


def events(folder, kind):
    return [line for line in lines(folder, "events.jsonl") if line["event"] == kind]


def kept(folder):
    return [checkpoint["step"] for checkpoint in surefoot.status(folder)["checkpoints"]]


def outcome(folder):
    """The checksum of every saved tensor, the rest of the user's state, and the whole log."""
    manifest = RunFolder(folder).resolve("last")
    assert manifest.run["finished"]
    tensors = {name: [p.checksum for p in r.pieces] for name, r in manifest.tensors.items()}
    entries = {k: v for k, v in manifest.state["entries"].items() if not k.startswith("_")}
    return {"step": manifest.step, "tensors": tensors, "entries": entries, "log": lines(folder)}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "lock" not in path.name)
    return {path: path.read_bytes() for path in files}


def logged_step(folder):
    return RunFolder(folder).metrics.tail().get("step", 0)


def run_with_kills(job, folder, *, last_step, kills, seed):
    """SIGKILL `job(folder)` a random moment after random steps. Returns how many kills landed."""
    chance, landed = random.Random(seed), 0
    for step in sorted(chance.sample(range(1, last_step - 2), kills)):
        child = Child(job, folder)
        wait_until(lambda: child.poll() is not None or logged_step(folder) >= step)  # noqa: B023
        time.sleep(chance.uniform(0, 0.004))
        status = child.kill()
        assert status in (0, -9)
        landed += status == -9
    assert Child(job, folder).wait() == 0
    return landed
