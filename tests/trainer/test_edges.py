"""Unusual but legitimate models, callbacks and schedules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, (X.sum(1) > 0).long())


class Crash(Exception):
    pass


class After(surefoot.Callback):
    def __init__(self, action):
        self.action = action

    def after_step(self, trainer, values):
        self.action(trainer)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


class Bank(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("bank", torch.zeros(0, 4))

    def forward(self, x):
        if self.training:
            self.bank = torch.cat([self.bank, x[:1]])
        return super().forward(x - self.bank.sum(0) / 10)


def trainer(folder, model=mlp, crash=None, **options):
    def loss_fn(model, batch, info):
        if info.training and info.step == crash:
            raise Crash
        return F.cross_entropy(model(batch[0]), batch[1])

    return surefoot.Trainer(
        folder, model, loss_fn, batch_size=4, seed=0, save_every=3, progress=False, **options
    )


def assert_resumes(tmp_path, **options):
    trainer(tmp_path / "straight", **options).fit(DATA, DATA, epochs=2)
    for step in (4, 7):
        with pytest.raises(Crash):
            trainer(tmp_path / "crashed", crash=step, **options).fit(DATA, DATA, epochs=2)
    resumed = trainer(tmp_path / "crashed", **options)
    resumed.fit(DATA, DATA, epochs=2)
    straight, crashed = (surefoot.status(tmp_path / name) for name in ("straight", "crashed"))
    assert crashed["fingerprint"] == straight["fingerprint"]
    return resumed


@pytest.mark.parametrize("switch", [nn.Module.eval, lambda module: module.requires_grad_(False)])
def test_what_a_callback_switches_off_stays_off(tmp_path, switch):
    assert_resumes(tmp_path, callbacks=[After(lambda t: t.step == 2 and switch(t.model[1]))])


def test_a_growing_buffer_resumes_and_lends_its_earlier_shapes(tmp_path):
    resumed = assert_resumes(tmp_path, model=Bank, keep_every=6)
    for step in (0, 6):
        rows = resumed.predict(DATA, lambda m, batch: [len(m.bank)] * len(batch[0]), which=step)
        assert (rows[0], len(resumed.model.bank)) == (step, 12)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_resumes(tmp_path):
    quantization = pytest.importorskip("torch.ao.quantization")

    def build():
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    assert_resumes(tmp_path, model=build)


def test_a_torch_schedule_that_has_reached_0_is_not_extended(tmp_path):
    scheduler = {"name": "LinearLR", "start_factor": 1.0, "end_factor": 0.0, "total_iters": 6}
    trainer(tmp_path, scheduler=scheduler).fit(DATA, epochs=1)
    with pytest.raises(surefoot.SurefootError, match="learning rate to 0"):
        trainer(tmp_path, scheduler=scheduler).fit(DATA, epochs=2)
    assert surefoot.status(tmp_path)["finished"]


def test_a_callback_that_evaluates_still_draws_new_numbers_each_step(tmp_path):
    drawn = []

    def action(trainer):
        trainer.evaluate(DATA)
        drawn.append(torch.rand(()).item())

    trainer(tmp_path, callbacks=[After(action)]).fit(DATA, steps=3)
    assert len(set(drawn)) == 3


def test_a_rate_that_a_callback_sets_over_a_named_schedule_survives(tmp_path):
    built = []

    def optimizer(parameters):
        built.append(torch.optim.SGD(parameters, lr=0.1))
        return built[-1]

    def halve(_):
        built[-1].param_groups[0]["lr"] /= 2

    assert_resumes(tmp_path, optimizer=optimizer, scheduler="linear", callbacks=[After(halve)])


def test_predictions_that_are_not_one_for_each_sample_are_refused(tmp_path):
    with pytest.raises(surefoot.SurefootError, match="2 rows for 4 samples"):
        trainer(tmp_path).predict(DATA, lambda model, batch: model(batch[0]).T)
