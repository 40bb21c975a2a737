"""Streams without state: what they remember of earlier epochs, and whether they read the same."""

import json
import random

import numpy as np
import pytest
import torch
from support.feeds import ALONE, Stream, contents, flat, ids, on_processes, take, walk
from torch.utils.data import DataLoader, IterableDataset

import surefoot
from surefoot.data import Cursor, Loading, open_feed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class CountsFirst(IterableDataset):
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.RandomState(self.epoch).permutation(6).tolist())


class CountsLast(IterableDataset):
    def __init__(self):
        self.epoch = self.served = 0

    def __iter__(self):
        for item in np.random.RandomState(self.epoch).permutation(6).tolist():
            self.served += 1
            yield item
        self.epoch += 1


class Shuffles(IterableDataset):
    def __init__(self, generator, order):
        self.generator, self.order = generator, order

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)


class Draws(IterableDataset):
    def __init__(self, seed=0):
        self.generator = torch.Generator().manual_seed(seed)

    def __iter__(self):
        return (torch.randint(99, (), generator=self.generator) for _ in range(6))


class DrawsLate(Draws):
    def __iter__(self):
        yield from range(5)
        yield torch.randint(99, (), generator=self.generator)


class ShufflesLast(Shuffles):
    def __iter__(self):
        yield from self.order
        self.generator.shuffle(self.order)


def pipeline():
    wds = pytest.importorskip("webdataset")
    return wds.DataPipeline(lambda: iter(range(6)), wds.detshuffle(bufsize=6, initial=6))


REMEMBERING = {
    "counts first": CountsFirst,
    "counts last": CountsLast,
    "random": lambda: Shuffles(random.Random(0), list(range(6))),
    "numpy": lambda: Shuffles(np.random.default_rng(0), np.arange(6)),
    "legacy numpy": lambda: Shuffles(np.random.RandomState(0), list(range(6))),
    "torch": Draws,
    "draws late": DrawsLate,
    "shuffles last": lambda: ShufflesLast(random.Random(0), list(range(6))),
    "webdataset": pipeline,
}


class Crash(Exception):
    pass


def train(folder, batches, crash_at=None, **options):
    """The samples of all steps, with those before a resume taken from the checkpoint."""
    seen = {"ids": []}
    try:
        with surefoot.Run(folder, state={"seen": seen}, save_every=1, **options) as run:
            for batch in batches(run):
                if run.step == crash_at:
                    raise Crash
                seen["ids"] += batch.tolist()
    except Crash:
        pass
    return seen["ids"]


def last_resume(folder):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "resume"][-1]


@pytest.mark.parametrize("kind", REMEMBERING)
def test_a_stream_that_remembers_gives_what_a_plain_loop_gets(kind, tmp_path):
    make = REMEMBERING[kind]
    stream = make()
    expected = [[int(item) for item in stream] for _ in range(4)]
    assert expected[1] != expected[2]

    def batches(run):
        return run.batches(make(), batch_size=2, epochs=4)

    for step in (1, 3, 4, 8, 9):
        train(tmp_path, batches, step)
    assert train(tmp_path, batches) == flat(expected)
    assert last_resume(tmp_path)["level"] == 1


@pytest.mark.parametrize("kind", REMEMBERING)
def test_a_stream_that_remembers_rolls_back(kind):
    straight = take(REMEMBERING[kind](), 12, batch_size=2)
    feed = open_feed(REMEMBERING[kind](), Loading(batch_size=2), 0, ALONE)
    for done in (0, 4, 1, 6, 0, 3):
        cursor = straight[done - 1].after if done else Cursor()
        assert contents(walk(feed, cursor, 6)) == contents(straight[done : done + 6])


def test_a_list_that_only_the_loop_changes_is_not_carried_over():
    stream = Stream(6)
    stream.weights = [0]
    for batch in open_feed(stream, Loading(batch_size=2), 0, ALONE).epoch(Cursor()):
        stream.weights[0] = batch.number + 1
    assert batch.after.stream is None


@pytest.mark.parametrize("persistent", [True, False])
def test_workers_remember_as_they_do_in_torch(persistent, tmp_path):
    def loader():
        return DataLoader(CountsLast(), batch_size=2, num_workers=1, persistent_workers=persistent)

    plain = loader()
    expected = flat(batch.tolist() for _ in range(3) for batch in plain)
    for step in (3, 7, None):
        seen = train(tmp_path, lambda run: run.batches(loader(), epochs=3), step)
    assert seen == expected


@pytest.mark.parametrize("kept", [True, False])
def test_a_loop_may_keep_its_stream_or_build_one_for_each_epoch(kept, tmp_path):
    def epochs(numbers, read):
        stream = Draws()
        for epoch in numbers:
            yield from read(DataLoader(stream if kept else Draws(epoch), batch_size=2))

    expected = flat(batch.tolist() for batch in epochs(range(4), iter))
    for step in (3, 4, 9, None):
        seen = train(tmp_path, lambda run: epochs(run.epochs(4), run.batches), step)
    assert seen == expected


@pytest.mark.lapse
@pytest.mark.parametrize("changed", [[1, 0, 2, 3, 4, 5, 6, 7], [0, 1, 2], [0, 1, 2, 3]])
def test_a_stream_that_reads_differently_is_reported(changed, tmp_path):
    class Listed(IterableDataset):
        def __init__(self, items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    def on(items):
        return lambda run: run.batches(Listed(items), batch_size=2, steps=4)

    train(tmp_path, on(range(8)), 2)
    with pytest.raises(surefoot.SurefootError, match=r"first 2 steps of epoch 0.*accept"):
        train(tmp_path, on(changed))
    with pytest.warns(RuntimeWarning, match="first 2 steps of epoch 0"):
        train(tmp_path, on(changed), strict=False)
    assert last_resume(tmp_path)["level"] == 3


def test_a_replay_is_done_once_and_other_micro_batches_are_no_difference():
    straight = take(Stream(20), 4, batch_size=4)
    stream, cursor = Stream(20), straight[1].after
    feed = open_feed(stream, Loading(batch_size=4, micro_batch_size=2), 0, ALONE)
    assert feed.seek(cursor) is None
    assert ids(feed.epoch(cursor))[:2] == ids(straight[2:])
    assert stream.loaded == list(range(20))


def test_every_process_learns_that_one_read_differently(tmp_path):
    def work(group):
        cursor = take(Stream(9, 10 * group.rank), 2, group=group, batch_size=4)[-1].after
        same, changed = [
            open_feed(Stream(9, first * group.rank), Loading(batch_size=4), 0, group).seek(cursor)
            for first in (10, 20)
        ]
        return same, changed.message

    for same, changed in on_processes(2, tmp_path, work):
        assert same is None and "do not hold" in changed
