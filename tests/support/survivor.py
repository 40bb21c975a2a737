"""A tiny job that uses everything a checkpoint holds, for tests that abuse its storage."""

import torch
from torch import nn
from torch.nn import functional as F

import surefoot
from surefoot.folder.folder import RunFolder

STEPS = 6


def build(width=8):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(14, 4), torch.randn(14, 1))
    model = nn.Sequential(
        nn.Linear(4, width).requires_grad_(False),
        nn.BatchNorm1d(width),
        nn.Dropout(0.3),
        nn.Linear(width, 1),
    )
    return model, data


def loop(folder, *, steps=STEPS, width=8, each=lambda run: None, **options):
    """Train with Run, calling `each` in every step. Returns the step that it started from."""
    model, data = build(width)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    options = {"seed": 0, "save_every": 2, "progress": False} | options
    with surefoot.Run(folder, state={"model": model, "optimizer": optimizer}, **options) as run:
        first = run.step
        for x, y in run.batches(data, batch_size=4, steps=steps):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
            each(run)
    return first


def fit(folder, *, steps=STEPS, **options):
    """Train the same model with Trainer."""
    model, data = build()
    defaults = {"seed": 0, "save_every": 2, "eval_every": 2, "best": "min:loss", "progress": False}
    trainer = surefoot.Trainer(
        folder,
        model,
        lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        optimizer={"name": "AdamW", "lr": 0.05},
        batch_size=4,
        **defaults | options,
    )
    trainer.fit(data, data, steps=steps)


def outcome(location):
    """All that a finished run must share with an undisturbed one: its bits and its log."""
    folder = RunFolder(location)
    last = folder.resolve("last")
    folder.verify(last)
    assert last.run["finished"]
    hashes = {name: [p.checksum for p in record.pieces] for name, record in last.tensors.items()}
    return last.step, hashes, last.run["best"], folder.store.read("metrics.jsonl")
