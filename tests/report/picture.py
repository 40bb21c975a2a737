"""Make docs/report.png, from two real runs that are killed and that meet a bad batch.

PYTHONPATH=tests python tests/report/picture.py
"""

import io
import tempfile
from pathlib import Path

import torch
from PIL import Image
from support.browser import Browser
from support.processes import Child, die
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot.cli import main


def train(folder, lr, kill_at=None):
    torch.manual_seed(0)
    inputs = torch.randn(22_000, 16)
    labels = (torch.tanh(inputs @ torch.randn(16, 32) / 3) @ torch.randn(32, 8)).argmax(1)

    def loss_fn(model, batch, info):
        if info.training and info.step == kill_at:
            die()
        scores = model(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1])
        if info.training and info.step == 870 and lr > 0.001:
            loss = loss * torch.nan
        accuracy = (scores.argmax(1) == batch[1]).float().mean()
        return surefoot.Loss(loss, stats={"accuracy": accuracy})

    trainer = surefoot.Trainer(
        folder,
        lambda: nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 8)),
        loss_fn,
        optimizer={"name": "AdamW", "lr": lr},
        scheduler={"name": "cosine", "warmup": "5%"},
        batch_size=128,
        seed=0,
        save_every=100,
        eval_every=100,
        clip_norm=1.0,
        progress=False,
    )
    parts = [TensorDataset(inputs[at], labels[at]) for at in (slice(20_000), slice(20_000, None))]
    trainer.fit(*parts, steps=1500)


def picture(place):
    for name, lr, kills in (("lr-3e-4", 0.0003, [680]), ("lr-3e-3", 0.003, [370, 1160])):
        for kill_at in [*kills, None]:
            assert Child(train, place / name, lr, kill_at).wait() == (-9 if kill_at else 0)
    page = place / "report.html"
    assert main(["report", *map(str, sorted(place.glob("lr-*"))), "--out", str(page)]) == 0
    browser = Browser(place / "profile")
    try:
        browser.open(page)
        browser.open(page, height=int(browser.boxes("#lost .card")[0]["bottom"]) + 12)
        return Image.open(io.BytesIO(browser.screenshot()))
    finally:
        browser.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as place:
        image = picture(Path(place)).convert("RGB")
    image.quantize(256, kmeans=500).save("docs/report.png", optimize=True)
