"""Bad steps end in finite weights, and in the same ones whenever saves and failures came."""

import contextlib
import copy

import pytest
import torch
from support.processes import Child, die
from support.training import (
    At,
    Augmented,
    Crash,
    cross_entropy,
    events,
    kept,
    logged,
    outcome,
    seeded,
    trainer,
)
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot import SurefootError

BAD_STEP = 11


def nan_batch(folder, **options):
    def loss_fn(model, batch, info):
        return cross_entropy(
            model, (batch[0] * (torch.nan if info.step + 1 == BAD_STEP else 1), batch[1])
        )

    return trainer(folder, loss_fn, **options)


def infinite_gradient(folder, **options):
    def loss_fn(model, batch, info):
        bias = model[4].bias[0]
        steep = (bias - bias.detach()).sqrt() if info.step + 1 == BAD_STEP else 0
        return cross_entropy(model, batch) + steep

    return trainer(folder, loss_fn, **options)


def poisoning(folder, target=lambda optimizer, weight: weight.data, once=None, **options):
    now = {}

    def loss_fn(model, batch, info):
        now["step"] = info.step + 1
        return cross_entropy(model, batch)

    def poison(optimizer, *_):
        if now["step"] == BAD_STEP and (once is None or once.pop("armed", False)):
            target(optimizer, optimizer.param_groups[0]["params"][0])[0, 0] = torch.inf

    def optimizer(parameters):
        built = torch.optim.AdamW(parameters, lr=0.01)
        built.register_step_post_hook(poison)
        return built

    return trainer(folder, loss_fn, optimizer=optimizer, **options)


def poisoned_moments(folder, **options):
    """No loss ever shows this: the weight just stops moving."""
    return poisoning(
        folder, lambda optimizer, weight: optimizer.state[weight]["exp_avg_sq"], **options
    )


def spiking(folder, **options):
    def loss_fn(model, batch, info):
        return cross_entropy(model, batch) * (100 if info.step + 1 == BAD_STEP + 3 else 1)

    return trainer(folder, loss_fn, spike={"window": 4}, **options)


@pytest.mark.parametrize(
    ("build", "skipped"),
    [
        (nan_batch, [11]),
        (infinite_gradient, [11]),
        (poisoning, [11]),
        (poisoned_moments, [11]),
        (spiking, [11, 12, 13, 14]),
    ],
)
def test_the_outcome_does_not_depend_on_saves_or_kills(tmp_path, build, skipped):
    def fit(folder, save_every, callbacks=()):
        options = dict(scheduler="cosine", best="min:loss", keep=1, micro_batch_size=4)
        job = build(folder, save_every=save_every, callbacks=callbacks, **options)
        job.fit(Augmented(), Augmented(8), steps=20)

    fit(tmp_path / "straight", 1000)
    expected = outcome(tmp_path / "straight")
    assert [n for n in range(1, 21) if n not in dict(logged(tmp_path / "straight"))] == skipped
    assert all(t.isfinite().all() for t in surefoot.load_weights(tmp_path / "straight").values())
    for save_every in (1, 3, 11):
        folder = tmp_path / str(save_every)
        fit(folder, save_every)
        assert outcome(folder) == expected
        folder = tmp_path / f"killed-{save_every}"
        for step in (BAD_STEP, BAD_STEP + 2, BAD_STEP + 5):
            assert Child(fit, folder, save_every, [At(step, lambda _: die())]).wait() == -9
        fit(folder, save_every)
        assert outcome(folder) == expected


@pytest.mark.parametrize("build", [nan_batch, infinite_gradient, poisoning])
def test_a_skip_advances_the_schedule_and_nothing_else(tmp_path, build):
    build(tmp_path, scheduler="linear", save_every=1, keep=99).fit(Augmented(), steps=12)
    before, after, later = (surefoot.load_weights(tmp_path, step) for step in (10, 11, 12))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert later["1.num_batches_tracked"] == 11
    assert dict(logged(tmp_path, "lr"))[12] == pytest.approx(0.01 / 12)
    assert {event["step"] for event in events(tmp_path, "skip")} >= {BAD_STEP}


def test_a_transient_fault_is_replayed_and_skips_nothing(tmp_path):
    poisoning(tmp_path / "a", once={}, save_every=4).fit(Augmented(), steps=16)
    poisoning(tmp_path / "b", once={"armed": True}, save_every=4).fit(Augmented(), steps=16)
    assert [event["to"] for event in events(tmp_path / "b", "rollback")] == [8]
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_a_spike_sets_later_checkpoints_aside(tmp_path):
    spiking(tmp_path, save_every=1, keep=2).fit(Augmented(), steps=16)
    aside = surefoot.status(tmp_path)["aside"]
    assert [(each["step"], each["reason"]) for each in aside][-1] == (13, "rollback")


def test_a_spike_is_trained_on_unless_asked(tmp_path):
    def loss_fn(model, batch, info):
        return cross_entropy(model, batch) * (100 if info.step == 14 else 1)

    trainer(tmp_path, loss_fn).fit(Augmented(), steps=16)
    assert len(logged(tmp_path)) == 16


@pytest.mark.parametrize(("steps", "stops_at"), [(50, 10), (3, 3)])
def test_repeated_failure_names_the_step_the_samples_and_the_tensor(tmp_path, steps, stops_at):
    def loss_fn(model, batch):
        bias = model[4].bias[0]
        return cross_entropy(model, batch) + (bias - bias.detach()).sqrt()

    samples = r"samples \[0, 1, 2, 3, 4, 5, 6, 7\]"
    with pytest.raises(
        SurefootError, match=f"step {stops_at},.*gradient of 4.bias.*{samples}"
    ) as error:
        trainer(tmp_path, loss_fn).fit(Augmented(8), steps=steps, shuffle=False)
    assert error.value.exit_status == 1
    assert not surefoot.status(tmp_path)["finished"]


def test_an_optimizer_that_always_poisons_stops_the_run_with_sound_checkpoints(tmp_path):
    job = trainer(tmp_path, optimizer={"name": "SGD", "lr": float("inf")})
    with pytest.raises(SurefootError, match=r"step 10,.*makes model/0\.weight non-finite"):
        job.fit(Augmented(), steps=50)
    for step in kept(tmp_path):
        assert all(t.isfinite().all() for t in surefoot.load_weights(tmp_path, step).values())


def test_a_callback_that_spoils_the_state_is_named_as_the_suspect(tmp_path):
    spoil = At(3, lambda job: job.model[0].bias.data.fill_(torch.nan))
    with pytest.raises(SurefootError, match=r"model/0\.bias.*step 3.*callback"):
        trainer(tmp_path, callbacks=[spoil]).fit(Augmented(), steps=6)


def test_fp16_overflows_only_lower_the_scale_as_torchs_scaler_does(tmp_path):
    data = TensorDataset(torch.randn(8, 4) * 30)

    def loss_fn(model, batch):
        return model(batch[0]).float().square().mean()

    def fit(folder, *callbacks):
        model = seeded(lambda: nn.Linear(4, 2))
        optimizer = {"name": "SGD", "lr": 1e-4}
        options = dict(precision="fp16", scheduler="linear", save_every=3, callbacks=callbacks)
        with contextlib.suppress(Crash):
            trainer(folder, loss_fn, model, optimizer=optimizer, **options).fit(
                data, steps=20, shuffle=False
            )
        return model

    plain, scaler, scales = seeded(lambda: nn.Linear(4, 2)), torch.amp.GradScaler("cpu"), []
    start = copy.deepcopy(plain.state_dict())
    optimizer = torch.optim.SGD(plain.parameters())
    for step in range(20):
        optimizer.param_groups[0]["lr"] = 1e-4 * (1 - step / 20)
        scales.append(scaler.get_scale())
        with torch.autocast("cpu", torch.float16):
            loss = loss_fn(plain, data.tensors)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    model = fit(tmp_path / "a")
    assert scales[-1] < scales[5] < scales[0] and not torch.equal(plain.weight, start["weight"])
    assert [scale for _, scale in logged(tmp_path / "a", "loss_scale")] == scales
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert events(tmp_path / "a", "skip") == []
    fit(tmp_path / "b", At(5))
    fit(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
