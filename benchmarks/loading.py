"""Batches against a plain DataLoader's, in CPU time: lists of tokens, images and a table."""

import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import surefoot
from benchmarks.figures import Figure, ratio
from benchmarks.harness import Setup, rotated

_BATCH = 32


class _Documents(IterableDataset):
    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(0)
        while True:
            yield torch.randint(50_000, (256,), generator=generator).tolist()


class _Images(Dataset):
    def __init__(self, side: int) -> None:
        self.pixels = torch.rand(8, 3, side, side)

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels[index % 8], index % 10


def measure(setup: Setup) -> list[Figure]:
    logging.getLogger("surefoot").setLevel(logging.ERROR)
    tokens = DataLoader(_Documents(), _BATCH, collate_fn=list)
    loaders = {"a stream of token lists": tokens}
    for side in (32, 224):
        images = DataLoader(_Images(side), _BATCH, collate_fn=lambda rows: default_collate(rows))
        loaders[f"images of {side} pixels with a collate_fn"] = images
    if setup.has_peer("datasets"):
        import datasets

        table = datasets.Dataset.from_dict({"ids": torch.randint(50_000, (8192, 128)).tolist()})
        loaders["a table of lists"] = DataLoader(table, _BATCH, collate_fn=list)
        loaders["a table of tensors"] = DataLoader(table.with_format("torch"), _BATCH)
    steps, figures = setup.size(100, 2), []
    for name, loader in loaders.items():
        ours, theirs = partial(_stepping, setup, loader, steps), partial(_plain, loader, steps)
        figures.append(_compared(setup, f"{name}: a step that only loads", ours, theirs))
    for step in setup.size((300, 3000), (2,)):
        _until(folder := setup.new_folder(), tokens, step)
        ours, theirs = partial(_until, folder, tokens, step), partial(_plain, tokens, step)
        figures.append(_compared(setup, f"token lists: a resume at step {step:,}", ours, theirs))
    return figures


def _compared(setup: Setup, name: str, *contestants: Callable[[], float]) -> Figure:
    seconds: dict[Any, list[float]] = {each: [] for each in contestants}
    for number in range(setup.size(5, 1)):
        for each in rotated(contestants, number):
            seconds[each].append(each())
    return ratio(name, *seconds.values())


def _plain(loader: DataLoader, steps: int) -> float:
    began = time.process_time()
    deque(itertools.islice(loader, steps), maxlen=0)
    return time.process_time() - began


def _stepping(setup: Setup, loader: DataLoader, steps: int) -> float:
    """The run's own work for a step is included, and its start is not."""
    with surefoot.Run(setup.new_folder(), {"seen": {}}, progress=False) as run:
        marks = [time.process_time() for _ in run.batches(loader, steps=steps + 4)]
    return marks[-1] - marks[3]


def _until(folder: Path, loader: DataLoader, step: int) -> float:
    """From entering the run to the batch that follows `step`, at which it has saved."""
    began = time.process_time()
    with (
        contextlib.suppress(InterruptedError),
        surefoot.Run(folder, {"seen": {}}, save_every=step, progress=False) as run,
    ):
        for _ in run.batches(loader):
            if run.step == step:
                seconds = time.process_time() - began
                raise InterruptedError
    return seconds
