"""The order of samples and the seeds: fixed for good, uniform, and complete."""

import random
import tracemalloc
from collections import Counter
from math import factorial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.feeds import ALONE, Noisy, Seat, flat, ids, take

from surefoot import Run
from surefoot.data import PLAN_VERSION, Cursor, Loading, Purpose, open_feed, reseed
from surefoot.data.permutation import permuted
from surefoot.data.plan import Plan
from surefoot.data.seeds import derive


def first_batch(size, epoch=0, seed=0, width=6):
    return next(Plan(size, seed, width).batches(epoch)).tolist()


def test_vectors_of_this_plan_version():
    """If one of these changes, saved runs resume on other samples: raise PLAN_VERSION."""
    assert PLAN_VERSION == 1
    assert derive(1, 2, 3, Purpose.LOAD) == 6334888010968928577
    assert first_batch(10) == [2, 8, 6, 3, 5, 7]
    assert first_batch(4096, epoch=1) == [2249, 1258, 3193, 2500, 2025, 2432]
    assert first_batch(4097, seed=-1) == [2395, 4078, 406, 3512, 1412, 2021]
    assert first_batch(10**12, epoch=3, seed=2**64 - 2) == [
        478724971103,
        186298976773,
        948369963176,
        320637470053,
        839475286105,
        418169477263,
    ]
    lengths = np.arange(1000) % 17
    assert next(Plan(1000, 0, 4, lengths=lengths).batches(0, 400)).tolist() == [507, 473, 677, 388]
    budget = Plan(1000, 0, None, lengths=lengths, max_tokens=40)
    assert next(budget.batches(0)).tolist() == [327, 956, 259, 735, 786, 616, 582, 667, 106, 72]
    reseed(1, 2, 3, Purpose.COMPUTE)
    assert torch.initial_seed() == derive(1, 2, 3, Purpose.COMPUTE)
    assert (np.random.randint(1000), random.getrandbits(10)) == (927, 794)


def test_each_argument_changes_all_three_generators():
    def draws(*key):
        reseed(*key)
        return torch.rand(()).item(), np.random.rand(), random.random()

    base = (1, 2, 3, Purpose.LOAD)
    others = [
        (1 + 2**32, *base[1:]),
        (1, 3, *base[2:]),
        (1, 2, 4, base[3]),
        (1, 2, 3, Purpose.BUILD),
    ]
    assert draws(*base) == draws(*base)
    assert len(set(flat(draws(*key) for key in [base, *others]))) == 15


@given(st.integers(1, 30_000), st.integers(0, 2**64 - 1), st.data())
@settings(max_examples=40)
def test_it_is_a_permutation_and_any_slice_agrees(size, key, data):
    whole = permuted(size, key, 0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    assert np.array_equal(permuted(size, key, start, stop), whole[start:stop])


def assert_uniform(counts):
    """Chi-squared lies within about five standard deviations of its mean, on either side."""
    counts = np.asarray(counts, dtype=float).ravel()
    freedom = counts.size - 1
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_squared - freedom) < 5 * (2 * freedom) ** 0.5 + 5


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_data_set_is_equally_likely(size):
    orders = Counter(tuple(first_batch(size, epoch)) for epoch in range(3000))
    assert len(orders) == factorial(size)
    assert_uniform(list(orders.values()))


def test_every_sample_is_equally_likely_at_every_place_for_sizes_2_to_100():
    for size in range(2, 101):
        counts = np.zeros((size, size))
        for epoch in range(250):
            counts[np.arange(size), first_batch(size, epoch, seed=size, width=size)] += 1
        assert_uniform(counts)


@pytest.mark.parametrize("size", [4097, 10**9 + 7])
def test_the_feistel_network_mixes_places_and_neighbours(size):
    heads = np.array([permuted(size, derive(0, n, 0, Purpose.ORDER), 0, 64) for n in range(300)])
    bins = heads * 16 // size
    assert_uniform(np.bincount((np.arange(64) * 16 + bins).ravel(), minlength=1024))
    assert_uniform(np.bincount((bins[:, ::2] * 16 + bins[:, 1::2]).ravel(), minlength=256))
    assert_uniform(np.bincount(np.diff(heads).ravel() % size % 64, minlength=64))


@st.composite
def loadings(draw, size):
    kind = draw(st.sampled_from(["plain", "buckets", "budget"]))
    options = {"shuffle": draw(st.booleans())}
    if kind != "plain":
        options["lengths"] = np.random.default_rng(size).integers(0, 10, size)
    if kind == "budget":
        return options | {"max_tokens": draw(st.integers(9, 60))}
    return options | {"batch_size": draw(st.integers(1, 12) | st.integers(1, 2 * size))}


@given(st.integers(1, 260), st.data())
@settings(max_examples=120)
def test_each_sample_once_an_epoch_for_any_kill_point_and_process_count(size, data):
    options = data.draw(loadings(size))
    samples = torch.arange(size)
    steps = open_feed(samples, Loading(**options), 0, Seat(0, 1)).steps_in(0)
    straight = take(samples, steps, **options)
    kill = data.draw(st.integers(0, steps))

    seen, cursor = [], Cursor()
    for length in (kill, steps - kill):
        processes = data.draw(st.integers(1, 5))
        micro = data.draw(st.none() | st.integers(1, 9))
        ranks = [
            take(
                samples, length, cursor, group=Seat(r, processes), micro_batch_size=micro, **options
            )
            for r in range(processes)
        ]
        for views in zip(*ranks, strict=True):
            real = [m for view in views for m in view.micro_batches if m.samples]
            assert [m.index for m in real] == list(range(views[0].count))
            assert all(m.samples == len(m.data) <= (micro or size) for m in real)
            assert len({len(view.micro_batches) for view in views}) == 1
            assert {view.samples for view in views} == {len(flat(ids(views)))}
            seen.append(flat(ids(views)))
            cursor = views[0].after

    assert seen == ids(straight) == [batch.indices for batch in straight]
    assert sorted(flat(seen)) == list(range(size))
    assert [batch.last for batch in straight] == [False] * (steps - 1) + [True]
    assert cursor == Cursor(epoch=1)


def test_seeking_to_step_a_million_of_a_billion_samples_loads_and_holds_nothing_more():
    def one_step(cursor):
        dataset = Noisy(10**9)
        tracemalloc.start()
        (batch,) = take(dataset, 1, cursor, batch_size=32)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert dataset.loaded == batch.indices and len(batch.indices) == 32
        return batch, peak

    one_step(Cursor())
    _, early = one_step(Cursor())
    batch, late = one_step(Cursor(0, 10**6, 32 * 10**6))
    assert batch.number == 10**6
    assert late < 1.05 * early < 1_000_000


@pytest.mark.parametrize(
    "options", [{"batch_size": 4}, {"max_tokens": 12, "lengths": [1 + i % 6 for i in range(11)]}]
)
def test_a_cursor_of_batches_alone_rolls_into_later_epochs(options):
    straight = take(torch.arange(11), 14, **options)
    for done in range(13):
        (batch,) = take(torch.arange(11), 1, Cursor(0, done, None), **options)
        assert (batch.indices, batch.after) == (straight[done].indices, straight[done].after)


def test_a_branch_may_change_the_batch_size_inside_an_epoch():
    samples = torch.arange(23)
    before = take(samples, 2, batch_size=4)
    after = take(samples, 3, before[-1].after, batch_size=5)
    assert sorted(flat(ids(before + after))) == list(range(23)) and after[-1].last
    (batch,) = take(samples, 1, before[-1].after, batch_size=20, drop_last=True)
    assert (batch.epoch, batch.samples) == (1, 20)


def test_buckets_cut_padding_and_are_sorted_inside_and_shuffled_among_themselves():
    lengths = np.random.default_rng(0).integers(1, 200, 2001)
    batches = [lengths[b] for b in Plan(2001, 0, 8, lengths=lengths).batches(0)]
    assert sum(b.max() * len(b) for b in batches) < 1.03 * lengths.sum()
    assert all((np.diff(b) <= 0).all() for b in batches)
    assert 15 < (np.diff([b[0] for b in batches[:50]]) > 0).sum() < 35
    assert [len(b) for b in batches] == [8] * 250 + [1]


def test_a_token_budget_is_never_exceeded_and_is_mostly_used():
    lengths = np.random.default_rng(0).integers(1, 200, 2001)
    plan = Plan(2001, 0, None, lengths=lengths, max_tokens=2000)
    padded = [lengths[b].max() * len(b) for b in plan.batches(0)]
    assert max(padded) <= 2000 and np.mean(padded) > 1850


@pytest.mark.parametrize("lengths", [None, list(range(10))])
def test_drop_last_drops_other_samples_each_epoch(lengths):
    batches = take(torch.arange(10), 20, batch_size=4, drop_last=True, lengths=lengths)
    assert {batch.samples for batch in batches} == {4} and batches[-1].epoch == 9
    assert set(flat(ids(batches))) == set(range(10))


@pytest.mark.parametrize("size", [1, 777, 300_000])
def test_counting_a_token_budgets_batches_agrees_with_making_them(size):
    lengths = np.random.default_rng(size).integers(0, 200, size)
    plan = Plan(size, 3, None, lengths=lengths, max_tokens=999)
    assert plan.steps_in(2) == sum(1 for _ in plan.batches(2))


def test_many_positions_at_once_are_those_of_one_at_a_time():
    assert permuted(50_000, 9, 0, 50_000)[::5000].tolist() == [
        permuted(50_000, 9, at, at + 1)[0] for at in range(0, 50_000, 5000)
    ]


def test_a_long_run_on_a_token_budget_counts_only_a_few_epochs(tmp_path, monkeypatch):
    counted, count = set(), Plan.steps_in
    monkeypatch.setattr(Plan, "steps_in", lambda plan, e: counted.add(e) or count(plan, e))
    lengths = np.full(700_000, 10)
    with Run(tmp_path, state={"seen": {}}) as run:
        for _ in run.batches(range(len(lengths)), lengths=lengths, max_tokens=4000, epochs=50):
            run.stop()
    assert counted == {0, 1}


def test_a_large_subset_is_not_copied():
    subset = torch.utils.data.Subset(torch.zeros(1).expand(10**7), range(5, 10**7))
    tracemalloc.start()
    feed = open_feed(subset, Loading(batch_size=8), 0, ALONE)
    assert feed.describe()["subset"] and next(feed.epoch(Cursor())).samples == 8
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
