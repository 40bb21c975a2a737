"""Mistakes that would otherwise end in a finished run and a wrong model."""

import pytest
import torch
from support.training import At, Augmented, cross_entropy, trainer
from torch import nn

import surefoot
from surefoot import Loss, Phase, SurefootError


class Merging(nn.Linear):
    """As loralib's layers, it does more in `train` than set a flag."""

    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


@pytest.mark.parametrize("dropout", [True, False])
def test_after_an_evaluation_each_module_is_told_its_mode_again(tmp_path, dropout):
    seen = set()

    def loss(model, batch, info):
        seen.add((info.training, model[0].merged, model[0].training, model[1].merged))
        return cross_entropy(model, batch)

    model = nn.Sequential(Merging(6, 6), Merging(6, 2))
    phases = [Phase("train", eval_mode=lambda model: model[1])]
    job = trainer(tmp_path, loss, model, phases=phases, dropout=dropout, eval_every=2)
    job.fit(Augmented(), Augmented(8))
    assert seen == {(True, False, dropout, True), (False, True, False, True)}


def test_a_run_needs_one_step_with_weight(tmp_path, caplog):
    def job(folder, weighted):
        def loss(model, batch, info):
            return Loss(cross_entropy(model, batch), weight=info.step == weighted)

        return trainer(folder, loss)

    with pytest.raises(SurefootError, match="No step up to 12 had any weight"):
        job(tmp_path / "none", None).fit(Augmented(), steps=12)
    assert "No step up to 10" in caplog.text
    assert not surefoot.status(tmp_path / "none")["finished"]
    assert job(tmp_path / "one", 3).fit(Augmented(), steps=12).step == 12


def test_a_mistyped_best_is_found_in_the_first_step(tmp_path):
    def loss(model, batch, info):
        stats = None if info.training else {"accuracy": 1.0}
        return Loss(cross_entropy(model, batch), stats=stats)

    job = trainer(tmp_path, loss, best="max:acuracy")
    with pytest.raises(SurefootError, match="Did you mean 'accuracy'"):
        job.fit(Augmented(), Augmented(8))
    assert job.step == 1
    assert trainer(tmp_path, loss, best="max:accuracy").fit(Augmented(), Augmented(8)).step == 6


def test_the_check_of_best_takes_nothing_from_a_validation_stream(tmp_path):
    def loss(model, batch, info):
        stats = None if info.training else {"accuracy": 1.0}
        return Loss(cross_entropy(model, batch), stats=stats)

    samples = [Augmented(20)[index] for index in range(20)]
    listed, streamed = (
        trainer(tmp_path / name, loss, best="max:accuracy").fit(Augmented(), valid).metrics
        for name, valid in {"listed": samples, "streamed": iter(samples)}.items()
    )
    assert streamed["valid/loss"] == listed["valid/loss"]


def test_a_callback_that_changes_the_scored_weights_is_reported(tmp_path):
    clamp = At(6, lambda job: job.model[0].weight.data.clamp_(-0.1, 0.1))
    with pytest.warns(UserWarning, match="changed in step 6 after its 'loss'"):
        trainer(tmp_path, best="min:loss", callbacks=[clamp]).fit(Augmented(), Augmented(8))


def test_no_step_is_taken_at_a_negative_rate(tmp_path):
    def falling(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3)

    with pytest.raises(SurefootError, match=r"rate of step 5 would be -0\.00333"):
        trainer(tmp_path, scheduler=falling).fit(Augmented())
