"""Data sets and helpers for testing feeds."""

import json
import os
import random
from copy import deepcopy
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from support.processes import Child
from surefoot.data import Cursor, Loading, open_feed
from surefoot.data.nested import map_leaves
from surefoot.group import Group, join

ALONE = Group()


class Seat(Group):
    """One of several processes, for feeds that need not talk."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Noisy(Dataset):
    """Samples of (index, epoch, a draw from all three generators)."""

    def __init__(self, size):
        self.size, self.epoch, self.loaded = size, -1, []

    def __len__(self):
        return self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, self.epoch, noise()], dtype=torch.float64)


class Stream(IterableDataset):
    """Samples of (index, noise), shared out among the workers. It has no state."""

    def __init__(self, size, first=0):
        self.size, self.first, self.loaded = size, first, []

    def mine(self):
        info = get_worker_info()
        items = range(self.first, self.first + self.size)
        return items if info is None else items[info.id :: info.num_workers]

    def sample(self, index):
        self.loaded.append(index)
        return torch.tensor([index, noise()], dtype=torch.float64)

    def __iter__(self):
        return map(self.sample, self.mine())


class Resumable(Stream):
    """Keeps its place, and starts over when it has ended."""

    position = 0

    def __iter__(self):
        for index in self.mine()[self.position :]:
            self.position += 1
            yield self.sample(index)
        self.finish()

    def finish(self):
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def plain(value):
    return map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, value)


def walk(feed, cursor, steps):
    """The next batches from a cursor on, across epochs, as a training loop takes them."""
    taken = []
    while len(taken) < steps:
        batches = feed.epoch(deepcopy(cursor))
        for batch in islice(batches, steps - len(taken)):
            taken.append(batch)
            cursor = batch.after
            noise()  # Training draws from the same generators.
        batches.close()
    return taken


def take(data, steps, cursor=None, *, group=ALONE, seed=0, **loading):
    """The same from a new feed, as after a restart."""
    feed = open_feed(data, Loading(**loading), seed, group)
    try:
        return walk(feed, cursor or Cursor(), steps)
    finally:
        feed.close()


def contents(batches):
    return [
        (batch.epoch, batch.number, batch.last, [plain(m.data) for m in batch.micro_batches])
        for batch in batches
    ]


def ids(batches):
    """The first column of each real sample, batch by batch."""
    return [
        [int(row.reshape(-1)[0]) for m in batch.micro_batches if m.samples for row in m.data]
        for batch in batches
    ]


def flat(lists):
    return [item for items in lists for item in items]


def assert_resumes(make, steps, points=None, **options):
    """From every cursor, a new object gives the rest of what an uninterrupted feed gives."""
    straight = take(make(), steps, **options)
    for done in points or range(1, steps):
        resumed = take(make(), steps - done, straight[done - 1].after, **options)
        assert contents(resumed) == contents(straight[done:]), f"after {done} batches"
    return straight


def start_processes(size, folder, work):
    """Children that each run `work()` inside one process group."""
    store = folder / f"store-{os.urandom(4).hex()}"

    def member(rank):
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
        work()
        dist.barrier()

    return [Child(member, rank) for rank in range(size)]


def on_processes(size, folder, work):
    """What `work(group)` returns, as JSON, on each of `size` real processes."""

    def report():
        group = join()
        (folder / f"result-{group.rank}").write_text(json.dumps(work(group)))

    children = start_processes(size, folder, report)
    try:
        assert [child.wait() for child in children] == [0] * size
    finally:
        for child in children:
            child.kill()
    return [json.loads((folder / f"result-{rank}").read_text()) for rank in range(size)]
