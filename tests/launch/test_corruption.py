"""Faults that kill nothing: a flipped bit, a passing NaN, a slow rank."""

import logging
import time

import pytest
import torch
from support.distributed import on_ranks
from support.supervised import events, outcome
from torch import nn

import surefoot
from surefoot.group.watch import Stragglers


def train(folder, at_step=lambda model, step: None, *, max_norm=None, steps=12, **options):
    """Returns the warnings."""

    def build():
        layers = nn.Embedding(40, 4, max_norm=max_norm), nn.Flatten(), nn.BatchNorm1d(8)
        return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(8, 2))

    def loss_fn(model, batch, info):
        factor = at_step(model, info.step + 1) or 1.0
        return nn.functional.cross_entropy(model(batch.pop("x")), batch["y"]) * factor

    generator = torch.Generator().manual_seed(0)
    data = [{"x": x, "y": x[0] % 2} for x in torch.randint(40, (48, 2), generator=generator)]
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("surefoot").addHandler(handler)
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").addHandler(handler)
    options = {"batch_size": 12, "seed": 0, "save_every": 4, "progress": False, **options}
    surefoot.Trainer(folder, build, loss_fn, **options).fit(data, steps=steps)
    logging.getLogger("surefoot").removeHandler(handler)
    return said


@pytest.mark.parametrize(("size", "named"), [(2, "between the replicas"), (3, "on rank 1 from")])
def test_a_flipped_bit_is_rolled_back_and_a_majority_names_its_rank(tmp_path, size, named):
    def work(rank):
        pending = {6, 12}  # one is found by a save in the background, and one at the end

        def flip(model, step):
            if rank == 1 and step in pending:
                pending.remove(step)
                model[4].weight.data.view(torch.int32)[0, 0] ^= 1 << 20

        assert train(tmp_path / "straight") == []
        train(tmp_path / "run", flip)

    on_ranks(size, tmp_path, work)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "straight")
    rollbacks = events(tmp_path / "run", "rollback")
    assert [each["to"] for each in rollbacks] == [4, 8]
    assert all(f"model/4.weight differs {named}" in each["reason"] for each in rollbacks)


def test_a_difference_that_comes_back_is_level_2(tmp_path):
    def work(rank):
        return train(tmp_path / "run", max_norm=1.0), train(
            tmp_path / "run", max_norm=1.0, steps=16
        )

    said, _ = on_ranks(2, tmp_path, work)[0]
    assert sum("model/0.weight" in each and "level 2" in each for each in said) == 1
    assert len(events(tmp_path / "run", "rollback")) == 1
    (resume,) = events(tmp_path / "run", "resume")
    assert resume["level"] == 2 and "model/0.weight" in resume["reasons"][0]


def test_a_passing_nan_is_redone_and_a_lasting_one_is_skipped(tmp_path):
    passing = [float("nan")]
    train(tmp_path / "straight")
    train(tmp_path / "run", lambda _, step: step == 5 and passing and passing.pop())
    assert outcome(tmp_path / "run") == outcome(tmp_path / "straight")
    assert [each["step"] for each in events(tmp_path / "run", "redo")] == [5]

    train(tmp_path / "lasting", lambda _, step: step == 5 and float("nan"))
    assert [each["step"] for each in events(tmp_path / "lasting", "skip")] == [5]
    assert not events(tmp_path / "lasting", "redo")


def test_a_slow_rank_is_named(tmp_path):
    def work(rank):
        def dawdle(model, step):
            if rank == 1 and not events(tmp_path / "run", "straggler"):
                time.sleep(1)

        return train(tmp_path / "run", dawdle, steps=60, save_every=100)

    said = on_ranks(2, tmp_path, work)[0]
    assert [each["rank"] for each in events(tmp_path / "run", "straggler")] == [1]
    assert "Rank 1 keeps the others waiting" in said[0]


def test_ranks_that_take_turns_at_being_last_are_not_named():
    survey = Stragglers()
    for tick in range(1, 1000):
        assert (
            survey.add([{tick: tick + (tick // 5) % 2}, {tick: tick + 1 - (tick // 5) % 2}]) is None
        )
