"""What a save would not hold is named soon after the loop makes it, and not at a distant save."""

import pytest
import torch
from support.training import Crash

import surefoot


@pytest.mark.parametrize(("made_at", "told_at"), [(0, 1), (3, 4), (9, 16)])
def test_it_is_named_within_twice_the_steps_and_refused_at_the_save(
    tmp_path, caplog, made_at, told_at
):
    values, refused = {}, pytest.raises(surefoot.SurefootError, match="'values/x' is a object")
    with refused, surefoot.Run(tmp_path, {"values": values}, progress=False) as run:
        for step in run.steps(40):
            assert caplog.text.count("'values/x' is a object") == (step >= told_at)
            if step == made_at:
                values["x"] = object()
    assert run.step == 40


def test_it_may_be_there_between_saves(tmp_path):
    def train(crash_at=None):
        values = {"sum": 0}
        options = dict(save_every=4, progress=False, background_save=False)
        with surefoot.Run(tmp_path, {"values": values}, **options) as run:
            for step in run.steps(12):
                if step == crash_at:
                    raise Crash
                values.update(sum=values["sum"] + step, x=None if step % 4 == 3 else object())
        return values

    with pytest.raises(Crash):
        train(6)
    assert train() == {"sum": 66, "x": None}


@pytest.mark.parametrize("built", [torch.zeros(()), None])
def test_assigning_to_an_entry_is_an_error_by_the_next_save(tmp_path, built):
    state = {"values": {}, "ema": built}
    run = surefoot.Run(tmp_path, state, save_every=6, progress=False)
    with pytest.raises(surefoot.SurefootError, match=r"state\['ema'\] was assigned"), run:
        for step in run.steps(12):
            if step >= 4:
                state["ema"] = torch.ones(())
    assert (run.step, surefoot.status(tmp_path)["step"]) == (6, 0)
