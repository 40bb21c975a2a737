"""Averages, optimizers, predictions and a NaN, on a GPU."""

import contextlib

import pytest
import torch
from support.gpus import packages
from support.training import At, Augmented, Crash, outcome, trainer

import surefoot


@packages("schedulefree", "torchmetrics")
@pytest.mark.parametrize("name", ["lamb", "schedule-free"])
def test_averaged_weights_resume_with_the_same_bits(tmp_path, device, name):
    from support import modern

    options = {"device": device, "deterministic": True}
    modern.fit(tmp_path / "a", name, **options)
    for step in (8, 99):
        with contextlib.suppress(Crash):
            modern.fit(tmp_path / "b", name, save_every=3, callbacks=[At(step)], **options)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_predictions_reach_the_cpu_in_any_nesting(tmp_path, device):
    def nested(model, batch):
        return [{"boxes": (row, [row])} for row in model(batch[0])]

    rows = trainer(tmp_path, device=device).predict(Augmented(4), nested)
    assert {(row["boxes"][0].device.type, row["boxes"][1][0].device.type) for row in rows} == {
        ("cpu", "cpu")
    }


def test_a_loop_is_stopped_within_ten_steps_of_a_nan(tmp_path, device):
    weight = torch.ones((), device=device)
    with (
        pytest.raises(surefoot.SurefootError, match="began at step 4"),
        surefoot.Run(tmp_path, {"weight": weight}, progress=False) as run,
    ):
        for step in run.steps(100):
            weight.mul_(float("nan") if step == 3 else 1)
            run.log(loss=weight + 1)
    assert step <= 13
