"""Averaged weights are used with the BatchNorm statistics that they themselves give."""

import copy

import pytest
import torch
from support.distributed import on_ranks
from support.modern import free
from support.training import At, Crash, logged, outcome, seeded, trainer
from torch import nn
from torch.optim.swa_utils import update_bn

import surefoot

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))
AVERAGES = [{"optimizer": {"name": "AdamW", "lr": 0.05}, "ema": 0.99}, {"optimizer": free}]


def build():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


def loss(model, x):
    return (model(x) - x[:, :1] * x[:, 1:2]).square().mean()


def fitted(folder, steps, **options):
    job = trainer(folder, loss, seeded(build), batch_size=64, **options)
    job.fit(X, X, steps=steps)
    return job


def misfit(weights):
    """How far the statistics are from those that torch measures for these weights."""
    model = build()
    model.load_state_dict(weights)
    update_bn([X], right := copy.deepcopy(model))
    return float((model[1].running_var / right[1].running_var).log().abs().max())


@pytest.mark.parametrize("options", AVERAGES)
def test_every_way_to_the_averages_has_their_statistics(tmp_path, options):
    live = {}
    note = At(200, lambda job: live.update(copy.deepcopy(job.model[1].state_dict(prefix="1."))))
    job = fitted(tmp_path / "run", 200, eval_every=100, callbacks=[note], **options)
    weights = surefoot.load_weights(tmp_path / "run")
    assert misfit(weights) < 0.15
    if "ema" in options:
        assert misfit(weights | live) > 0.4
    exported = torch.load(surefoot.export(tmp_path / "run", tmp_path / "out.pt"))
    for other in (exported, dict(job.model.state_dict())):
        torch.testing.assert_close(other, weights, rtol=0, atol=0)
    score = logged(tmp_path / "run", "valid/loss")[-1][1]
    assert score == pytest.approx(loss(job.model.eval(), X).item(), rel=1e-6)


def test_measuring_leaves_the_training_as_it_is(tmp_path):
    for name, ema in (("plain", None), ("averaged", 0.9)):
        fitted(tmp_path / name, 8, ema=ema)
    assert len({surefoot.status(each)["fingerprint"] for each in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("options", AVERAGES)
def test_a_resume_ends_on_the_same_statistics(tmp_path, options):
    fitted(tmp_path / "straight", 30, eval_every=10, **options)
    with pytest.raises(Crash):
        fitted(tmp_path / "broken", 30, eval_every=10, save_every=7, callbacks=[At(23)], **options)
    fitted(tmp_path / "broken", 30, eval_every=10, **options)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "straight")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_all_processes_hold_the_same_statistics(tmp_path, strategy):
    def work(rank):
        job = fitted(tmp_path / "run", 4, ema=0.9, strategy=strategy)
        saved = surefoot.load_weights(tmp_path / "run")["1.running_var"]
        assert torch.equal(job.model[1].running_var, saved)

    on_ranks(2, tmp_path, work)
