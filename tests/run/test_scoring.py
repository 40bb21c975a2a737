"""`best=` and notices in the user's own loop."""

import warnings

import pytest
import torch
from support.distributed import on_ranks

import surefoot


def loop(folder, before=dict, after=dict):
    """Returns the warnings. `before` and `after` the update give what to log."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with surefoot.Run(folder, state, best="min:val_loss", progress=False) as run:
            for _ in run.steps(4):
                run.log(before())
                model(torch.ones(2)).sum().backward()
                state["optimizer"].step()
                model.zero_grad()
                run.log(after())
    return [str(each.message) for each in caught if "best" in str(each.message)]


def score():
    return {"loss": 2.0, "val_loss": 1.0}


def test_a_score_that_is_taken_before_the_update_is_reported(tmp_path):
    [warning] = loop(tmp_path / "early", before=score)
    assert "changed in step 1 after its 'val_loss'" in warning
    assert loop(tmp_path / "late", after=score) == []


def test_a_near_miss_of_the_name_is_reported_at_once(tmp_path):
    assert "Did you mean 'val/loss'" in loop(tmp_path, after=lambda: {"val/loss": 1.0})[0]


def test_no_process_misses_a_score_that_the_first_one_logged(tmp_path):
    def work(rank):
        return loop(tmp_path / "run", after=dict if rank else score)

    assert on_ranks(2, tmp_path / "logs", work) == [[], []]


def test_control_codes_reach_no_notice_and_no_error(tmp_path, caplog):
    loop(folder := tmp_path / "\x1b]0;title\x07", after=score)
    loop(folder, after=score)
    with pytest.raises(surefoot.SurefootError) as refusal:
        surefoot.load_weights(folder, 99)
    for text in (caplog.messages[-1], str(refusal.value)):
        assert "0;title" in text and text.isprintable()
