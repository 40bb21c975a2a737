"""One workload in a plain loop, under `Run`, and under `Trainer`. None of them ends."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import surefoot
from benchmarks.harness import Contestant
from benchmarks.workloads import Workload

ENDLESS = 10**9


def contestant(train: Callable[..., None], workload: Workload, **options: Any) -> Contestant:
    return lambda tick, folder: train(workload.ticking(tick), folder, **options)


def plain(workload: Workload, folder: Path) -> None:
    """It logs nothing, checks nothing and saves nothing."""
    model, optimizer = workload.build()
    loader = workload.loader()
    while True:
        for batch in loader:
            workload.step(model, optimizer, batch)


def run(workload: Workload, folder: Path, **options: Any) -> None:
    model, optimizer = workload.build()
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder / "run", state, seed=0, **options) as run:
        for batch in run.batches(workload.data, workload.batch_size, **_loading(workload)):
            run.log(loss=workload.step(model, optimizer, batch))


def trainer(workload: Workload, folder: Path, **options: Any) -> None:
    torch.manual_seed(0)
    settings = {"optimizer": workload.optimizer, "batch_size": workload.batch_size, **options}
    surefoot.Trainer(
        folder / "run",
        workload.model(),
        workload.loss,
        clip_norm=workload.clip_norm,
        seed=0,
        **settings,
    ).fit(workload.data, **_loading(workload))


def _loading(workload: Workload) -> dict[str, Any]:
    return {"steps": ENDLESS, "collate_fn": workload.collate_fn, "lengths": workload.lengths}
