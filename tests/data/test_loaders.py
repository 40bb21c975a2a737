"""A user's DataLoader keeps its meaning, and resumes whatever its sampler does."""

import random
from itertools import count

import numpy as np
import pytest
import torch
from support.feeds import (
    ALONE,
    Noisy,
    Seat,
    assert_resumes,
    contents,
    flat,
    ids,
    on_processes,
    take,
    walk,
)
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from surefoot.data import Cursor, Loading, in_order, open_feed
from surefoot.errors import SurefootError


class Lazy:
    """Draws as it goes, from a global generator and from an unseeded one of its own."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return (random.randrange(4) + int(self.rng.integers(4)) for _ in range(7))


class ShufflesInPlace:
    def __init__(self):
        self.batches = [[0, 1], [2], [3, 4, 5], [6]]

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class CountsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from np.roll(np.arange(7), self.epoch).tolist()
        self.epoch += 1


SETTINGS = {
    "shuffle": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler([1] * 7, 7)},
    "subset": lambda: {"batch_size": 2, "sampler": SubsetRandomSampler([1, 3, 4, 5, 6])},
    "own generator": lambda: {
        "batch_size": 3,
        "sampler": RandomSampler(range(7), replacement=True, generator=torch.Generator()),
    },
    "lazy": lambda: {"batch_size": 3, "sampler": Lazy()},
    "in place": lambda: {"batch_sampler": ShufflesInPlace()},
    "counts epochs": lambda: {"batch_size": 3, "sampler": CountsEpochs()},
    "distributed": lambda: {"batch_size": 3, "sampler": DistributedSampler(range(7), 1, 0)},
    "unbatched": lambda: {"batch_size": None, "sampler": SubsetRandomSampler([1, 2, 3, 4])},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_resume_and_rollback_give_the_same_batches_and_epochs_differ(settings):
    def make(**more):
        return DataLoader(Noisy(7), **settings(), **more)

    straight = assert_resumes(make, 12)
    orders = [tuple(flat(b.indices for b in straight if b.epoch == epoch)) for epoch in range(3)]
    assert len(set(orders)) > 1

    feed = open_feed(make(num_workers=1, persistent_workers=True), Loading(), 0, ALONE)
    assert contents(walk(feed, Cursor(), 10)) == contents(straight[:10])
    assert contents(walk(feed, straight[4].after, 7)) == contents(straight[5:])
    feed.close()


def test_an_endless_sampler_resumes_without_loading_what_it_skips():
    dataset = Noisy(10)
    loader = DataLoader(dataset, batch_size=2, sampler=count())
    assert ids(take(loader, 1, Cursor(0, 500, 1000))) == [[1000, 1001]]
    assert min(dataset.loaded) == 1000


def test_the_users_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(5)
    sampler = WeightedRandomSampler([1] * 7, 7, generator=generator)
    take(DataLoader(Noisy(7), batch_size=3, sampler=sampler), 4)
    assert sampler.generator is generator
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(5).get_state())


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 3, "collate_fn": sum},
        {"batch_size": None},
        {"batch_size": None, "sampler": BatchSampler(range(7), 3, False)},
        {"batch_size": 2, "sampler": [5, -1, 0]},
        {"batch_sampler": [[4, 2], [0], [1, 6, 5]]},
    ],
)
def test_without_randomness_it_gives_what_the_loader_gives(settings):
    loader = DataLoader(torch.arange(14).reshape(7, 2), **settings)
    feed = open_feed(loader, Loading(), 0, ALONE)
    assert feed.steps_in(0) == len(loader)
    got = [batch.micro_batches[0].data.tolist() for batch in feed.epoch(Cursor())]
    assert got == [batch.tolist() for batch in loader]


def test_worker_init_fn_sees_the_users_data_set():
    def init(worker):
        get_worker_info().dataset[:] = [10 + worker] * 4

    loader = DataLoader([0] * 4, num_workers=2, worker_init_fn=init)
    assert ids(take(loader, 4)) == [[10], [11], [10], [11]]


def test_a_stateful_dataloader_is_a_dataloader():
    assert_resumes(lambda: StatefulDataLoader(Noisy(7), batch_size=3, shuffle=True), 5)


def test_its_batch_size_is_per_process():
    loader = DataLoader(torch.arange(20), batch_size=3)
    assert ids(take(loader, 2, group=Seat(1, 2))) == [[3, 4, 5], [9, 10, 11]]


def test_evaluation_ignores_shuffling_and_dropping_but_keeps_a_split():
    def seen(**settings):
        loader = DataLoader(torch.arange(5), batch_size=2, drop_last=True, **settings)
        return flat(ids(in_order(loader, Loading(batch_size=64), 0, ALONE)))

    assert seen(shuffle=True) == [0, 1, 2, 3, 4]
    assert seen(sampler=SubsetRandomSampler([4, 0, 2])) == [4, 0, 2]
    assert seen(sampler=[3, 1, 0]) == [3, 1, 0]


def test_on_two_processes(tmp_path):
    samples = torch.arange(7)

    def work(group):
        sampler = DistributedSampler(samples)
        loader = DataLoader(samples, batch_size=2, sampler=sampler)
        got = ids(assert_resumes(lambda: loader, 4, group=group))
        expected = []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            expected += [batch.tolist() for batch in loader]
        assert got == expected

        own = Subset(samples, range(group.rank, 7, 2))
        with pytest.raises(SurefootError, match="different lengths or splits"):
            take(own, 1, group=group, batch_size=2)
        shared = DataLoader(samples, batch_sampler=[[0, 1], [2], [3, 4, 5]])
        dealt = assert_resumes(lambda: shared, 3, group=group)
        return {
            "evaluated": ids(in_order(loader, Loading(), 0, group)),
            "dealt": ids(dealt),
            "sizes": [(batch.samples, batch.count, len(batch.micro_batches)) for batch in dealt],
            "own": ids(take(DataLoader(own), 4, group=group)),
            "own evaluated": ids(in_order(DataLoader(own), Loading(), 0, group)),
        }

    first, second = on_processes(2, tmp_path, work)
    assert (first["evaluated"], second["evaluated"]) == ([[0, 1], [4, 5]], [[2, 3], [6]])
    assert (first["dealt"], second["dealt"]) == ([[0, 1], [3, 4, 5], [0, 1]], [[2], [], [2]])
    assert first["sizes"] == second["sizes"] == [[3, 2, 1], [3, 1, 1], [3, 2, 1]]
    assert (first["own"], second["own"]) == ([[0], [2], [4], [0]], [[1], [3], [5], [1]])
    assert first["own evaluated"] == [[0], [2], [4], [6]]
    assert second["own evaluated"] == [[1], [3], [5], []]


class ShufflesWhenTold:
    def __init__(self):
        self.indices = list(range(6))

    def set_epoch(self, epoch):
        random.shuffle(self.indices)

    def __iter__(self):
        return iter(self.indices)


class CountsFromItsClass:
    epoch = 0

    def __iter__(self):
        yield from np.roll(np.arange(6), self.epoch).tolist()
        self.epoch += 1


def test_a_set_epoch_that_builds_on_its_earlier_calls_resumes():
    assert_resumes(lambda: DataLoader(torch.arange(6), 3, sampler=ShufflesWhenTold()), 10)


@pytest.mark.parametrize("kind", [ShufflesWhenTold, CountsFromItsClass])
def test_a_sampler_that_remembers_may_get_a_new_loader_each_epoch(kind):
    def order(sampler, epoch):
        return ids(take(DataLoader(torch.arange(6), 6, sampler=sampler), 1, Cursor(epoch)))

    kept = kind()
    assert [order(kept, epoch) for epoch in range(4)] == [order(kind(), n) for n in range(4)]


def test_evaluation_ignores_the_shuffle_of_a_loader_of_ready_made_batches():
    loader = DataLoader(torch.arange(6).reshape(6, 1), batch_size=None, shuffle=True)
    assert ids(in_order(loader, Loading(), 0, ALONE)) == [[index] for index in range(6)]


def test_a_rollback_undoes_attributes_that_the_sampler_gained():
    feed = open_feed(
        DataLoader(torch.arange(6), 6, sampler=CountsFromItsClass()), Loading(), 0, ALONE
    )
    straight = walk(feed, Cursor(), 3)
    assert ids(walk(feed, Cursor(1), 2)) == ids(straight[1:])
