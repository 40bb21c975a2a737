"""`Tokens` and `Mix`."""

import pickle
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import write_corpus
from support.feeds import Noisy, assert_resumes, flat, ids, take
from torch.utils.data import DataLoader, SubsetRandomSampler, random_split

from surefoot import Mix, Run, SurefootError, Tokens
from surefoot.data import corpus


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_TOKENS", 10)


@pytest.mark.parametrize(("first", "size"), [(0, 2**16), (70_000, 2**17)])
def test_samples_run_across_shards(tmp_path, first, size):
    tokens = Tokens(write_corpus(tmp_path, range(first, first + 403), size=size), 25)
    wanted = torch.arange(first, first + 400).view(16, 25)
    assert torch.equal(torch.stack(list(tokens)), wanted) and tokens[0].dtype == torch.int64
    assert torch.equal(pickle.loads(pickle.dumps(tokens))[-1], wanted[-1])  # noqa: S301
    batches = assert_resumes(lambda: Tokens(tmp_path, 25), 5, [3], batch_size=4, workers=1)
    assert batches[0].tokens == 100


def test_damage_is_named(tmp_path):
    with pytest.raises(SurefootError, match="surefoot tokenize"):
        Tokens(tmp_path, 4)
    opened = Tokens(write_corpus(tmp_path, range(35), size=50), 5)
    with pytest.raises(SurefootError, match="holds 35 tokens"):
        Tokens(tmp_path, 36)
    (tmp_path / "shard-00000.bin").write_bytes(b"\xff" * 20)
    with pytest.raises(SurefootError, match=r"00000\.bin holds the id 65535"):
        opened[0]
    (tmp_path / "shard-00001.bin").write_bytes(bytes(7))
    for attempt in (lambda: opened[2], lambda: Tokens(tmp_path, 5)):
        with pytest.raises(SurefootError, match=r"00001\.bin is truncated"):
            attempt()
    (tmp_path / "tokens.json").write_text('{"format": 2}')
    with pytest.raises(SurefootError, match="newer surefoot"):
        Tokens(tmp_path, 5)


def test_a_resume_knows_a_corpus_and_a_mix_by_their_content(tmp_path):
    def train(names, weights, steps):
        data = Mix([Tokens(tmp_path / name, 2) for name in names], weights, length=20)
        with Run(tmp_path / "run", state={"seen": {}}) as run:
            return len(list(run.batches(data, batch_size=2, steps=steps)))

    for name, first in {"a": 0, "b": 100, "changed": 101}.items():
        write_corpus(tmp_path / name, range(first, first + 40))
    write_corpus(tmp_path / "foreign", range(100, 140), tokenizer="b")
    shutil.copytree(tmp_path / "b", tmp_path / "copy")
    assert [train("ab", [1, 3], 2), train(["a", "copy"], [0.25, 0.75], 3)] == [2, 1]
    for names, weights, message in [
        (["a", "changed"], [1, 3], r"data\.tokens was"),
        ("ab", [1, 1], "'5 of 20 . 15 of 20', and is now '10 of"),
        (["a", "foreign"], [1, 3], "different tokenizers"),
        (["foreign", "foreign"], [1, 3], r"data\.tokenizer was"),
    ]:
        with pytest.raises(SurefootError, match=message):
            train(names, weights, 4)


def sources(sizes):
    return [range(10**6 * number, 10**6 * number + size) for number, size in enumerate(sizes)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=1, max_size=4),
    st.none() | st.integers(1, 150),
    st.booleans(),
)
def test_a_mix_holds_its_proportions_and_uses_up_a_source_before_it_repeats(pairs, length, shuffle):
    sizes, weights = zip(*pairs, strict=True)
    mix = Mix(sources(sizes), weights, length=length)
    order = flat(ids(take(mix, 3 * -(-len(mix) // 16), batch_size=16, shuffle=shuffle)))
    first = order[: len(mix)]
    if length is None:
        assert len(set(first)) == len(first)
        assert any((len(mix) + 1) * w > size * sum(weights) for size, w in pairs)
    for number, (size, weight) in enumerate(pairs):
        share = sum(item // 10**6 == number for item in first)
        assert abs(share - len(mix) * weight / sum(weights)) < 1
        own = [item for item in order if item // 10**6 == number]
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


def test_any_stretch_of_a_mix_is_in_proportion_and_drawn_from_all_over():
    mix = Mix(sources([700_000, 900_000]), [0.7, 0.3])
    assert (len(mix), mix.counts) == (10**6, [700_000, 300_000])
    assert Counter(mix[i] // 10**6 for i in range(5000, 5100)) == {0: 70, 1: 30}
    seen = flat(ids(take(mix, 4, batch_size=500)))
    assert seen != flat(ids(take(mix, 4, batch_size=500, seed=1)))
    tenths = Counter((item - 10**6) // 90_000 for item in seen if item >= 10**6)
    assert len(tenths) == 10 and all(35 < count < 85 for count in tenths.values())


def test_a_mix_resumes_and_tells_its_data_sets_the_epoch():
    def make():
        return Mix([Noisy(5), Noisy(9), Noisy(3)], [1, 1, 0])

    batches = assert_resumes(make, 9, batch_size=4)
    assert all(b.micro_batches[0].data[:, 1].eq(b.epoch).all() for b in batches)
    loader = DataLoader(make(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    assert ids(take(loader, 9)) == ids(batches)
    assert sorted(Mix([[1, 2], [3]])) == [1, 2, 3]


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([], None, "list of data sets"),
        (["web", "code"], None, "is a str"),
        ([[1], iter([2])], None, "__len__"),
        ([[1], []], None, "1 of the Mix is empty"),
        *(([[1], [2]], bad, "2 numbers") for bad in ([1], [0, 0], [1, -1], [1, float("nan")], 1)),
    ],
)
def test_a_bad_mix_is_refused(datasets, weights, message):
    with pytest.raises(SurefootError, match=message):
        Mix(datasets, weights)


@pytest.mark.parametrize("by_sampler", [False, True])
def test_a_split_mix_never_trains_on_the_other_part(by_sampler):
    mix = Mix([torch.arange(40), torch.arange(40, 50)], weights=[0.5, 0.5])
    train, valid = random_split(mix, [16, 4], torch.Generator().manual_seed(0))
    held_out = {int(each) for each in valid}
    data = DataLoader(mix, 4, sampler=SubsetRandomSampler(train.indices)) if by_sampler else train
    trained = set(flat(ids(take(data, 12, batch_size=4))))
    assert len(trained) == 16 and not trained & held_out
    assert {int(each) for each in valid} == held_out
    assert len(set(flat(ids(take(mix, 20, batch_size=4))))) == 50  # whole, it moves on again


def test_a_split_mix_with_repeats_is_refused():
    train, _ = random_split(Mix([torch.arange(8), torch.arange(2)], length=20), [16, 4])
    with pytest.raises(SurefootError, match="Split each data set first"):
        take(train, 1, batch_size=4)
