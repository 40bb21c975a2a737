"""A resume that is refused leaves the model, the optimizer and the folder as they were."""

import copy

import numpy as np
import pytest
import torch
from support.distributed import on_ranks
from support.training import Augmented, contents, noisy_model, trainer
from torch import nn
from torch.optim.lr_scheduler import LinearLR

import surefoot


def spent(optimizer):
    return LinearLR(optimizer, 1.0, 0.0, total_iters=4)


def wider():
    return nn.Sequential(*noisy_model()[:-1], nn.Linear(12, 3))


CASES = {
    "seed": ({}, {"seed": 1}, "seed was 0"),
    "batch size": ({}, {"batch_size": 4}, "batch_size was 8"),
    "data": ({}, {"data": Augmented(45)}, "length was 44"),
    "model": ({}, {"model": wider}, "4.weight"),
    "array": ({"state": {"seen": np.zeros(2)}}, {"state": {"seen": np.zeros(3)}}, "type or shape"),
    "named schedule": ({"scheduler": "linear"}, {}, "reaches a rate of 0"),
    "own schedule": ({"scheduler": spent}, {}, "learning rate to 0"),
}


@pytest.mark.parametrize(("first", "then", "words"), CASES.values(), ids=CASES)
def test_nothing_changes(tmp_path, first, then, words):
    built = []

    def adam(parameters):
        built.append(torch.optim.Adam(parameters, lr=0.01))
        return built[-1]

    trainer(tmp_path, optimizer=adam, **first).fit(Augmented(), steps=4)
    options = {**first, **then}
    model, data = options.pop("model", noisy_model)(), options.pop("data", Augmented())
    model[0].bias.grad = torch.ones(12)
    weights, files = copy.deepcopy(model.state_dict()), contents(tmp_path)

    with pytest.raises(surefoot.SurefootError, match=words):
        trainer(tmp_path, model=model, optimizer=adam, **options).fit(data, steps=8)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(model[0].bias.grad, torch.ones(12))
    assert not built[-1].state and built[-1].param_groups[0]["lr"] == 0.01
    assert contents(tmp_path) == files


def test_a_partitioned_model_is_whole_again(tmp_path):
    pytest.importorskip("deepspeed")
    options = {"strategy": {"name": "deepspeed", "stage": 3}}

    def work(rank):
        trainer(tmp_path / "run", **options).fit(Augmented(), steps=2)
        refused = trainer(tmp_path / "run", batch_size=4, **options)
        weights = copy.deepcopy(refused.model.state_dict())
        with pytest.raises(surefoot.SurefootError, match="batch_size was 8"):
            refused.fit(Augmented(), steps=4)
        return all(torch.equal(v, weights[k]) for k, v in refused.model.state_dict().items())

    assert on_ranks(2, tmp_path, work) == [True, True]
