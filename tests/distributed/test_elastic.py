"""elastic_bits=True: the same bits on any number of processes."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.distributed import Job, run_cases
from support.distributed_scenarios import (
    LENGTH,
    Net,
    assert_same_log,
    assert_same_state,
    by_tokens,
    samples,
    train,
    trainer,
)
from support.processes import die
from torch import nn
from torch.utils.data import IterableDataset

import surefoot
from surefoot.folder.folder import RunFolder
from surefoot.strategies.elastic import TreeSum

CASES = ("dropout", "unused", "empty", "phases", "batch_loss")
ELASTIC = {"elastic_bits": True, "micro_batch_size": 1, "clip_norm": 0.3, "eval_batch_size": 4}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples())


def with_batch_norm():
    net = Net()
    net.body.append(nn.BatchNorm1d(LENGTH))
    return net


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, results = tmp_path_factory.mktemp("elastic"), {}
    for size in (1, 2, 3, 4):
        cases = {case: partial(train, root / f"{case}{size}", case, **ELASTIC) for case in CASES}
        cases["norm"] = partial(train, root / f"norm{size}", model=with_batch_norm, **ELASTIC)
        cases["plain"] = partial(train, root / f"plain{size}", "dropout", micro_batch_size=1)
        results[size] = run_cases(size, root, cases)
    return root, results


def fingerprint(folder):
    found = surefoot.status(folder)
    assert found["finished"]
    return found["fingerprint"]


@pytest.mark.parametrize("case", CASES)
def test_one_to_four_processes_give_one_fingerprint(runs, case):
    root, _ = runs
    for size in (2, 3, 4):
        assert fingerprint(root / f"{case}{size}") == fingerprint(root / f"{case}1")
        assert_same_log(root / f"{case}{size}", root / f"{case}1", within=0)


def test_without_it_they_differ(runs):
    assert len({fingerprint(runs[0] / f"plain{size}") for size in (1, 2, 3, 4)}) > 1


def test_it_computes_what_a_plain_run_does(runs, tmp_path):
    train(tmp_path, "unused", **{**ELASTIC, "elastic_bits": False})
    assert_same_state(tmp_path, runs[0] / "unused3")


def test_killed_on_four_and_finished_on_one(runs, tmp_path):
    def doomed(model, batch, info):
        return die() if info.step == 5 else by_tokens(model, batch)

    def finish(rank):
        torch.set_num_threads(2)  # as without torchrun, which sets 1
        train(tmp_path / "run", "dropout", **ELASTIC)

    options = {"loss_fn": doomed, "save_every": 2, "background_save": False, **ELASTIC}
    Job(4, tmp_path, lambda rank: train(tmp_path / "run", "dropout", **options)).wait()
    Job(1, tmp_path, finish).results()
    assert fingerprint(tmp_path / "run") == fingerprint(runs[0] / "dropout1")
    resumes = [each for each in RunFolder(tmp_path / "run").events.read() if "level" in each]
    assert [(each["step"], each["level"]) for each in resumes] == [(4, 1)]


def test_a_forward_pass_that_changes_buffers_is_refused_on_every_rank(runs):
    for results in runs[1].values():
        assert all("body.2.running_mean" in each["message"] for each in results["norm"])


def test_what_cannot_be_elastic_is_refused(tmp_path):
    with pytest.raises(surefoot.SurefootError, match='"single" or "ddp"'):
        trainer(tmp_path, strategy="fsdp", **ELASTIC)
    with pytest.raises(surefoot.SurefootError, match="a data set with a length"):
        trainer(tmp_path, **ELASTIC).fit(Stream(), steps=2)


@given(st.integers(1, 70), st.lists(st.floats(0, 1), max_size=8))
def test_the_tree_is_the_same_however_its_leaves_are_dealt(count, cuts):
    def tree_of(leaves):
        tree = TreeSum(lambda left, right: (left, right))
        for span, value in leaves:
            tree.push(span, value)
        return tree

    def expected(start, stop):
        half = 1 << max((stop - start - 1).bit_length() - 1, 0)
        middle = start + half
        return start if stop - start == 1 else (expected(start, middle), expected(middle, stop))

    edges = [0, *sorted(round(cut * count) for cut in cuts), count]
    shares = [tree_of(((leaf, 1), leaf) for leaf in range(a, b)) for a, b in pairwise(edges)]
    assert tree_of(node for share in shares for node in share.nodes).total() == expected(0, count)
