"""Data with a length: values, copies, epochs, identity and refusals."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.feeds import ALONE, Noisy, Seat, assert_resumes, contents, flat, ids, plain, take
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from surefoot.data import Loading, in_order, open_feed, to_device
from surefoot.errors import SurefootError

X, Y = torch.arange(36.0).reshape(12, 3), torch.arange(12)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * value for value in super().__getitem__(index))


DATA = {
    "tensor": X,
    "transposed": X.reshape(3, 12).T,
    "array": X.numpy(),
    "tensors": TensorDataset(X, Y),
    "one tensor": TensorDataset(X),
    "subclass": Doubled(X, Y),
    "subsets": Subset(Subset(TensorDataset(X, Y), [9, 1, 4, 7, 2, 0]), torch.tensor([5, 0, 3, 2])),
    "negative": Subset(TensorDataset(X, Y), [-1, 3, -5]),
    "tuples": [(x, n, n / 2, str(n), (x, x.numpy())) for n, x in enumerate(X)],
    "list": [{"x": x, "name": str(n), "n": n} for n, x in enumerate(X)],
}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_batches_are_what_default_collate_gives(data):
    for batch in take(data, 4, batch_size=5):
        got, expected = (
            batch.micro_batches[0].data,
            default_collate([data[i] for i in batch.indices]),
        )
        assert type(got) is type(expected) and repr(got) == repr(expected)


def test_getitems_is_asked_once_a_batch_with_plain_integers():
    class Batched(Noisy):
        def __getitems__(self, indices):
            self.loaded.append(indices)
            return [torch.tensor(index) for index in indices]

    dataset = Batched(5)
    take(dataset, 2, batch_size=3, shuffle=False)
    assert repr(dataset.loaded) == "[[0, 1, 2], [3, 4]]"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", ["tensor", "passed through", "unbatched"])
def test_changing_a_batch_in_place_leaves_the_data_alone(form, workers):
    store = torch.zeros(2, 70_000).share_memory_()  # Rows that are too large for a pipe.
    data, options = {
        "tensor": (store, {"batch_size": 2, "shuffle": False, "workers": workers}),
        "passed through": (store, {"batch_size": 2, "collate_fn": list, "workers": workers}),
        "unbatched": (DataLoader(store, batch_size=None, num_workers=workers), {}),
    }[form]
    take(data, 1, **options)[0].micro_batches[0].data[0].add_(1)
    assert not store.any()


def test_random_augmentation_resumes_and_never_repeats():
    batches = assert_resumes(lambda: Noisy(7), 7, batch_size=3, micro_batch_size=2)
    draws = [row[2] for _, _, _, parts in contents(batches) for row in flat(parts)]
    assert len(set(draws)) == len(draws) == 17


def test_augmentation_is_the_same_for_any_process_count_given_a_micro_batch_size():
    def parts(processes):
        options = {"batch_size": 8, "micro_batch_size": 2}
        views = flat(
            take(Noisy(8), 1, group=Seat(r, processes), **options) for r in range(processes)
        )
        return [plain(m.data) for view in views for m in view.micro_batches if m.samples]

    assert parts(1) == parts(3)


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": 2, "persistent": True}])
def test_set_epoch_reaches_data_sets_inside_wrappers(options):
    data = ConcatDataset([Subset(Noisy(9), [1, 2]), Noisy(2)])
    for epoch, _, _, parts in contents(take(data, 6, batch_size=2, **options)):
        assert {row[1] for row in flat(parts)} == {epoch}


def test_set_epoch_may_change_the_length():
    class Growing(Noisy):
        def set_epoch(self, epoch):
            self.size = 2 + 2 * epoch

    batches = assert_resumes(lambda: Growing(2), 6, batch_size=2)
    assert [batch.epoch for batch in batches] == [0, 1, 1, 2, 2, 2]


def test_evaluation_takes_each_sample_once_in_order_and_leaves_the_epoch_alone():
    for processes in (1, 2, 3, 7):
        dataset, loading = Noisy(5), Loading(batch_size=4, drop_last=True)
        ranks = [list(in_order(dataset, loading, 0, Seat(r, processes))) for r in range(processes)]
        assert flat(flat(ids(views)) for views in zip(*ranks, strict=True)) == list(range(5))
        assert all(len(batch.micro_batches) == 1 for batch in flat(ranks))
        assert dataset.epoch == -1


def test_evaluation_by_token_budget_keeps_the_order():
    loading = Loading(max_tokens=6, lengths=[1, 3, 2, 6, 1, 1])
    assert ids(in_order(torch.arange(6), loading, 0, ALONE)) == [[0, 1], [2], [3], [4, 5]]


def test_describe_sees_a_changed_split_and_ignores_what_may_change():
    def described(indices, group=ALONE, **options):
        loading = Loading(**{"batch_size": 2} | options)
        return open_feed(Subset(X, indices), loading, 0, group).describe()

    base = described([0, 1, 2])
    assert base == described(np.arange(3), Seat(1, 2), workers=2, micro_batch_size=1)
    assert base != described([0, 1, 3])
    assert base != described([0, 1, 2], batch_size=3)
    assert described([0, 1], lengths=[1, 2]) != described([0, 1], lengths=[2, 1])


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ([], {"batch_size": 2}, "empty"),
        (DataLoader([]), {}, "empty"),
        (DataLoader(X, batch_sampler=[]), {}, "empty"),
        (X, {}, "batch_size is missing"),
        (X, {"batch_size": 0}, "batch_size must be"),
        (X, {"batch_size": 2.0}, "batch_size must be"),
        (X, {"batch_size": True}, "batch_size must be"),
        (X, {"batch_size": 2, "micro_batch_size": -1}, "micro_batch_size must be"),
        (X, {"batch_size": 2, "workers": -1}, "workers must be"),
        (X, {"batch_size": 2, "collate_fn": "pad"}, "collate_fn must be"),
        (X, {"batch_size": 13, "drop_last": True}, "leaves no batch"),
        (X, {"batch_size": 2, "lengths": [1, 2]}, "2 entries, but the data set has 12"),
        (X, {"batch_size": 2, "lengths": [-1] * 12}, "whole numbers"),
        (X, {"batch_size": 2, "lengths": len}, "whole numbers"),
        (X, {"max_tokens": 8}, "needs lengths"),
        (X, {"max_tokens": 8, "lengths": range(12)}, "Sample 11 has length 11"),
        (X, {"max_tokens": 80, "lengths": Y, "batch_size": 2}, "only one"),
        (X, {"max_tokens": 80, "lengths": Y, "drop_last": True}, "drop_last"),
        (iter(X), {"max_tokens": 80, "lengths": Y}, "stream"),
        (DataLoader(X, batch_size=2), {"batch_size": 3}, "gives 2"),
        (DataLoader(X, shuffle=True), {"shuffle": False, "workers": 2}, "shuffle and workers"),
        ("train.txt", {"batch_size": 2}, "is a str"),
        ({"train": X}, {"batch_size": 2}, "'train'"),
        (None, {"batch_size": 2}, "not a data set"),
    ],
)
def test_refusals_come_when_the_feed_is_opened(data, options, words):
    with pytest.raises(SurefootError, match=words):
        open_feed(data, Loading(**options), 0, ALONE)


def test_uneven_samples_point_to_collate_fn():
    with pytest.raises(SurefootError, match="collate_fn="):
        take([torch.ones(1), torch.ones(2)], 1, batch_size=2)


def test_to_device_keeps_the_containers_and_the_original():
    @dataclass(frozen=True)
    class Box:
        inside: object

    class Graph:
        def to(self, device):
            return f"graph on {device}"

    pair = namedtuple("pair", "left right")
    encoding = UserDict(ids=X)
    encoding.offsets = [1]
    batch = {
        "a": [pair(X, "text"), (Box(X),)],
        "b": encoding,
        "c": pack_sequence([Y]),
        "d": Graph(),
    }
    moved = to_device(batch, "meta")
    assert moved["a"][0].left.is_meta and moved["a"][0].right == "text"
    assert moved["a"][1][0].inside.is_meta
    assert moved["b"]["ids"].is_meta and moved["b"].offsets == [1]
    assert moved["c"].data.is_meta and moved["c"].batch_sizes.is_cpu
    assert moved["d"] == "graph on meta"
    assert encoding["ids"] is X and batch["a"][1][0].inside is X
