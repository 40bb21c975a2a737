"""A stream that several readers read whole counts each sample once."""

import pytest
import torch
from support.feeds import Resumable, Stream, assert_resumes, flat, ids, on_processes, take
from torch.utils.data import DataLoader, IterableDataset

from surefoot.data import Loading, in_order
from surefoot.errors import SurefootError


class Plain:
    def sample(self, index):
        return torch.tensor([index])


class Whole(Plain, Stream):
    pass


class WholeWithState(Plain, Resumable):
    pass


class Listed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(torch.tensor(self.items)[:, None])


def joined(results):
    return [flat(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize(("kind", "workers"), [(Whole, 0), (WholeWithState, 0), (Whole, 1)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_processes_share_out_what_one_process_would_read(tmp_path, kind, workers, drop_last):
    options = {"batch_size": 3, "workers": workers, "drop_last": drop_last}

    def work(group):
        return ids(assert_resumes(lambda: kind(7), 6, group=group, **options))

    assert joined(on_processes(2, tmp_path, work)) == ids(take(kind(7), 6, **options))


def test_loaders_and_evaluations_are_shared_out_too(tmp_path):
    def work(group):
        batches = DataLoader(Listed(range(5)), batch_size=None)
        return [
            ids(take(DataLoader(Whole(14), 2, num_workers=2), 4, group=group)),
            ids(take(batches, 3, group=group)),
            ids(in_order(Whole(5), Loading(batch_size=4), 0, group)),
        ]

    workers, batches, evaluated = map(joined, zip(*on_processes(2, tmp_path, work), strict=True))
    assert sorted(flat(workers)) == list(range(14))
    assert batches == [[0, 1], [2, 3], [4]]
    assert evaluated == [[0, 1, 2, 3], [4]]


def test_streams_that_only_begin_alike_or_are_constant_lose_nothing(tmp_path):
    def work(group):
        own = [*range(20), *range(100 * (group.rank + 1), 100 * (group.rank + 1) + 10)]
        assert flat(ids(take(Listed(own), 15, group=group, batch_size=4))) == own
        assert take(Listed([0] * 8), 4, group=group, batch_size=4)[-1].after.epoch == 1

    on_processes(2, tmp_path, work)


def test_what_cannot_be_shared_out_stops_the_run(tmp_path):
    def work(group):
        with pytest.raises(SurefootError, match="same samples from the generator"):
            take(iter(Whole(9)), 1, group=group, batch_size=2)
        late = Listed([*range(80), *[100 + group.rank] * 20])
        with pytest.raises(SurefootError, match="but now they differ"):
            take(late, 25, group=group, batch_size=4)

    on_processes(2, tmp_path, work)
    with pytest.raises(SurefootError, match="2 workers reads the same samples"):
        take(DataLoader(Listed(range(9)), 2, num_workers=2), 1)
