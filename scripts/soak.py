"""Kill training jobs at random moments, and check that nothing is lost and nothing is left behind.

    python scripts/soak.py --kills 200 --folder /scratch/soak

Give a --folder on the file system that you will train on. Each job is killed with SIGKILL and
restarted until it finishes, and must then equal an undisturbed one bit for bit.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the first optimizer imports this: do it once, not in every job
from torch import nn
from torch.nn import functional as F

import surefoot
from surefoot.folder.folder import RunFolder
from surefoot.folder.verify import verify

STEPS = 40
OPTIONS = {"seed": 0, "keep": 1, "progress": False}


class Noisy(torch.utils.data.Dataset):
    """Draws from all three global generators, as augmentation does."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        noise = torch.randn(8) + np.random.rand() + random.random()
        return index / 50 + noise, torch.tensor([index % 3.0])


def build():
    torch.manual_seed(0)
    frozen = nn.Linear(8, 128).requires_grad_(False)
    return nn.Sequential(frozen, nn.BatchNorm1d(128), nn.Dropout(0.2), nn.Linear(128, 1))


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def with_run(folder, save_every, workers):
    model = build()
    optimizer = torch.optim.AdamW(model[1:].parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with surefoot.Run(folder, state=state, save_every=save_every, **OPTIONS) as run:
        for batch in run.batches(Noisy(), batch_size=8, steps=STEPS, workers=workers):
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            run.log(loss=loss)


def with_trainer(folder, save_every, workers):
    trainer = surefoot.Trainer(
        folder,
        build,
        loss_of,
        optimizer={"name": "AdamW", "lr": 0.01},
        scheduler={"name": "cosine", "warmup": 4},
        batch_size=8,
        micro_batch_size=4,
        eval_every=10,
        best="min:loss",
        save_every=save_every,
        device="cpu",
        **OPTIONS,
    )
    trainer.fit(Noisy(), Noisy(), steps=STEPS, workers=workers)


def attempt(job, arguments, seconds=None):
    """Run a job in a fork, and kill it after some time. Returns whether it was killed."""
    process = multiprocessing.get_context("fork").Process(target=job, args=arguments)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    require(process.exitcode in (0, -9), f"the job exited with {process.exitcode}", arguments[0])
    return process.exitcode != 0


def require(condition, problem, path):
    if not condition:
        sys.exit(f"FAILED: {problem}. The run is in {path}.")


def outcome(path):
    folder = RunFolder(path)
    last = folder.resolve("last")
    hashes = {name: [p.checksum for p in record.pieces] for name, record in last.tensors.items()}
    return hashes, folder.steps(), last.run["best"], (path / "metrics.jsonl").read_bytes()


def litter(path):
    return list(path.rglob(".surefoot-tmp-*"))


def survive(job, path, expected, seconds, kills, rng, tally):
    """Restart one job until it finishes, killing it at most `kills` times."""
    folder, newest = RunFolder(path), -1
    settings = (path, rng.choice([1, 1, 3]), rng.choice([0, 0, 0, 2]))
    limit = tally["kills"] + kills
    while attempt(job, settings, rng.uniform(0, seconds) if tally["kills"] < limit else None):
        tally["kills"] += 1
        tally["in a save"] += bool(litter(path))
        saved = [e["step"] for e in folder.events.read() if e["event"] == "checkpoint"]
        before, newest = max([newest, *saved]), max(folder.steps(), default=-1)
        require(newest >= before, f"step {before} was saved, and is gone", path)
        require(newest < 0 or not verify(path).damage, "a kill left damage", path)
        # A job that made no progress may have needed longer just to start.
        seconds *= 1.1 if newest == before else 1
    require(outcome(path) == expected, "the result differs from an undisturbed run's", path)
    names = sorted(entry.name for entry in path.iterdir())
    tidy = names == ["checkpoints", "events.jsonl", "metrics.jsonl", "run.json"]
    require(tidy and not litter(path), f"litter is left: {names} {litter(path)}", path)
    tally["runs"] += 1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to put the runs (default: /tmp)")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # a fork cannot use its parent's threads
    if args.folder:
        os.makedirs(args.folder, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="soak-", dir=args.folder))

    references = []
    for job in (with_run, with_trainer):
        began = time.monotonic()
        attempt(job, (root / job.__name__, 1, 0))
        references.append((job, outcome(root / job.__name__), (time.monotonic() - began) / 3))

    rng, tally = random.Random(args.seed), Counter()
    for job, expected, seconds in itertools.cycle(references):
        if tally["kills"] >= args.kills:
            break
        survive(job, root / "killed", expected, seconds, args.kills - tally["kills"], rng, tally)
        shutil.rmtree(root / "killed")
    shutil.rmtree(root)
    print(
        f"{tally['kills']} kills in {tally['runs']} runs, {tally['in a save']} of them with a "
        "save or a deletion half done: same bits, no saved step lost, no litter."
    )


if __name__ == "__main__":
    logging.disable(logging.INFO)
    main()
