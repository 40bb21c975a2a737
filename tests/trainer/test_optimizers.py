"""Optimizers and schedules by name, phases, and extending a run."""

import contextlib
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from support.training import At, Augmented, Crash, logged, outcome, trainer
from torch import nn

import surefoot
from surefoot import Phase, SurefootError
from surefoot.trainer.optimizers import parse_optimizer


def rates(folder):
    return [rate for _, rate in logged(folder, "lr")]


class HomeMadeRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))


def test_decay_spares_biases_and_norms_whatever_they_are_called():
    model = nn.ModuleDict(
        {
            "norm": nn.Linear(2, 2),
            "a": nn.LayerNorm(2),
            "b": nn.BatchNorm1d(2),
            "c": HomeMadeRMSNorm(),
            "d": nn.MultiheadAttention(2, 1),
            "e": nn.Embedding(2, 2),
        }
    )
    names = {parameter: name for name, parameter in model.named_parameters()}
    spec = parse_optimizer({"name": "adamw", "weight_decay": 0.1})
    decayed, spared = spec.build(model, list(names), fuse=True).param_groups
    assert (decayed["weight_decay"], spared["weight_decay"], spared["fused"]) == (0.1, 0, True)
    assert [names[parameter] for parameter in decayed["params"]] == [
        *("norm.weight", "d.in_proj_weight", "d.out_proj.weight", "e.weight")
    ]


@pytest.mark.parametrize("name", ["Adafactor", "Adam", "SGD", "RMSprop", "NAdam"])
def test_named_optimizers_learn(tmp_path, name):
    trainer(tmp_path, optimizer={"name": name, "lr": 0.05}).fit(Augmented(), Augmented(), epochs=6)
    losses = [loss for _, loss in logged(tmp_path, "valid/loss")]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        ({"name": "constant", "warmup": 4}, [0.25, 0.5, 0.75] + [1] * 7),
        ({"name": "linear", "warmup": "20%"}, [0.5, 1] + [1 - n / 8 for n in range(8)]),
        (
            {"name": "cosine", "floor": 0.1},
            [0.55 + 0.45 * math.cos(math.pi * n / 10) for n in range(10)],
        ),
        ({"name": "StepLR", "step_size": 5, "gamma": 0.5}, [1] * 5 + [0.5] * 5),
    ],
)
def test_schedules_follow_their_formulas(tmp_path, scheduler, factors):
    trainer(tmp_path, scheduler=scheduler).fit(Augmented(40), epochs=2)
    assert rates(tmp_path) == pytest.approx([0.01 * factor for factor in factors])


def test_two_epochs_then_four_equals_a_straight_four(tmp_path):
    trainer(tmp_path / "a").fit(Augmented(), Augmented(8), epochs=4)
    job = trainer(tmp_path / "b")
    job.fit(Augmented(), Augmented(8), epochs=2)
    job.fit(Augmented(), Augmented(8), epochs=3)
    trainer(tmp_path / "b").fit(Augmented(), Augmented(8), epochs=4)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_an_extended_schedule_never_jumps_unannounced(tmp_path, caplog):
    trainer(tmp_path / "floor", scheduler={"name": "cosine", "floor": 0.1}).fit(
        Augmented(), steps=4
    )
    trainer(tmp_path / "floor", scheduler={"name": "cosine", "floor": 0.1}).fit(
        Augmented(), steps=8
    )
    assert rates(tmp_path / "floor")[4:] == pytest.approx([0.001] * 4)

    trainer(tmp_path / "zero", scheduler="cosine").fit(Augmented(), steps=4)
    with pytest.raises(SurefootError, match=r'rate of 0 after 4 steps.*"total": 8'):
        trainer(tmp_path / "zero", scheduler="cosine").fit(Augmented(), steps=8)
    assert surefoot.status(tmp_path / "zero")["finished"]
    with caplog.at_level(logging.WARNING, "surefoot"):
        trainer(tmp_path / "zero", scheduler={"name": "cosine", "total": 8}).fit(
            Augmented(), steps=8
        )
    assert "the rate goes from 0 to 0.005" in caplog.text
    assert rates(tmp_path / "zero")[4] == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer": {"name": "AdamW", "lr": 0.5}}, "lr was 0.01"),
        ({"scheduler": {"name": "linear", "warmup": 2}}, "scheduler.warmup was 0"),
        ({"clip_norm": 1.0}, "clip_norm was not set"),
        ({"batch_size": 4}, "batch_size was 8"),
    ],
)
def test_changed_settings_are_refused(tmp_path, change, named):
    trainer(tmp_path, scheduler="linear").fit(Augmented(), steps=2)
    with pytest.raises(SurefootError, match=named):
        trainer(tmp_path, **{"scheduler": "linear", **change}).fit(Augmented(), steps=2)


def test_each_phase_has_its_own_loss_parameters_schedule_and_modes(tmp_path):
    seen = []

    def build():
        return nn.ModuleDict({"encoder": nn.Linear(6, 3), "decoder": nn.Linear(3, 6)})

    def encode(model, batch, info):
        seen.append((info.phase, model.encoder.training))
        return model.encoder(batch[0]).square().mean()

    def decode(model, batch, info):
        seen.append((info.phase, model.encoder.training))
        return F.mse_loss(model.decoder(model.encoder(batch[0])), batch[0])

    def fit(folder, *callbacks):
        phases = [
            Phase(
                "decode",
                decode,
                when=lambda info: info.epoch_progress >= 0.75,
                parameters=lambda model: model.decoder.parameters(),
                optimizer={"name": "SGD", "lr": 1.0},
                scheduler="linear",
                eval_mode=lambda model: [model.encoder],
            ),
            Phase("encode", encode, parameters=lambda model: model.encoder.parameters()),
        ]
        job = trainer(
            folder, None, build, phases=phases, save_every=1, keep=99, callbacks=callbacks
        )
        with contextlib.suppress(Crash):
            job.fit(Augmented(32), epochs=2)
        assert all(parameter.requires_grad for parameter in job.model.parameters())

    fit(tmp_path / "a")
    assert seen == ([("encode", True)] * 3 + [("decode", False)]) * 2
    assert rates(tmp_path / "a") == [0.01] * 3 + [1.0] + [0.01] * 3 + [0.5]
    for step, phase in logged(tmp_path / "a", "phase"):
        before, after = (surefoot.load_weights(tmp_path / "a", n) for n in (step - 1, step))
        changed = {key for key in before if not torch.equal(before[key], after[key])}
        assert changed == {f"{phase}r.weight", f"{phase}r.bias"}
    for callbacks in ([At(4)], [At(5)], []):
        fit(tmp_path / "b", *callbacks)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_a_layer_unfrozen_behind_the_optimizers_back_is_refused(tmp_path):
    job = trainer(tmp_path, callbacks=[At(2, lambda job: job.model[0].requires_grad_())])
    job.model[0].requires_grad_(False)
    with pytest.raises(SurefootError, match=r"0\.weight was unfrozen.*phases"):
        job.fit(Augmented(), steps=4)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"optimizer": "AdamV"}, "Did you mean 'Adam"),
        ({"optimizer": "__import__('os')"}, "has no optimizer"),
        ({"optimizer": {"name": "AdamW", "weight_decoy": 1}}, "Did you mean 'weight_decay'"),
        ({"optimizer": {"name": "AdamW", "lr": 0}}, "nothing would train"),
        ({"optimizer": {"name": "AdamW", "lr": -1}}, "Invalid learning rate"),
        ({"optimizer": "LBFGS"}, "surefoot.Run"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "a function of the parameters"),
        ({"optimizer": lambda _: torch.optim.SGD([torch.zeros(1)])}, "not in the model"),
        ({"scheduler": "cosin"}, "Did you mean 'cosine'"),
        ({"scheduler": {"name": "cosine", "warmup": 0.1}}, '"5%"'),
        ({"strategy": "dpp"}, "Did you mean 'ddp'"),
        ({"precision": "bf-16"}, "Did you mean 'bf16'"),
        ({"device": "abacus"}, "abacus"),
        ({"patience": 2}, "validation data"),
        ({"batch_size": None}, "batch_size is missing"),
        ({"callbacks": [print]}, "after_step"),
        ({"activation_checkpointing": True}, "no repeated blocks"),
    ],
)
def test_bad_settings_are_refused_before_the_folder_exists(tmp_path, options, named):
    with pytest.raises(SurefootError, match=named):
        trainer(tmp_path / "run", **options).fit(Augmented(), steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("loss_fn", "named"),
    [
        (lambda model, batch: model(batch[0]), r"scalar.*\[8, 2\]"),
        (lambda model, batch: 0.5, "returned a float"),
        (lambda model, batch: model(batch[0]).sum().detach(), "does not depend"),
        (lambda model, batch: surefoot.Loss(model(batch[0]).sum(), weight=-1), "0 or more"),
        (
            lambda model, batch: surefoot.Loss(model(batch[0]).sum(), stats={"y": batch[1]}),
            "y must",
        ),
    ],
)
def test_a_bad_loss_is_named_and_the_folder_stays_usable(tmp_path, loss_fn, named):
    with pytest.raises(SurefootError, match=named):
        trainer(tmp_path, loss_fn).fit(Augmented(), steps=2)
    assert trainer(tmp_path, seed=5).fit(Augmented(), steps=2).step == 2
