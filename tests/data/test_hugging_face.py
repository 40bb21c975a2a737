"""Hugging Face `datasets`, which surefoot recognises without importing."""

import pytest
from support.feeds import ALONE, assert_resumes, contents, flat, take
from torch.utils.data import DataLoader

from surefoot.data import Loading, open_feed


@pytest.fixture(scope="module")
def table():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"n": list(range(12))})


def numbers(batches, epoch):
    return flat(b.micro_batches[0].data["n"].tolist() for b in batches if b.epoch == epoch)


def test_a_table_is_known_by_its_fingerprint(table):
    def described(data):
        return open_feed(data, Loading(batch_size=5), 0, ALONE).describe()

    assert sorted(numbers(take(table, 3, batch_size=5), 0)) == list(range(12))
    assert described(table) != described(table.map(lambda row: {"n": row["n"] + 1}))


def test_a_stream_resumes_through_its_state_with_any_workers(table, caplog):
    def make():
        return table.to_iterable_dataset(num_shards=3)

    straight = assert_resumes(make, 7, batch_size=5)
    assert sorted(numbers(straight, 1)) == list(range(12))
    assert contents(take(make(), 6, straight[0].after, batch_size=5, workers=1)) == contents(
        straight[1:]
    )
    loaded = assert_resumes(lambda: DataLoader(make(), batch_size=3, num_workers=2), 8, points=[3])
    assert sorted(numbers(loaded, 0)) == list(range(12))
    assert "again" not in caplog.text


def test_a_shuffled_stream_is_replayed_because_its_state_loses_the_buffer(table):
    def make():
        return table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=4)

    batches = assert_resumes(make, 6, batch_size=4)
    assert numbers(batches, 0) != numbers(batches, 1)
    assert sorted(numbers(batches, 1)) == list(range(12))
