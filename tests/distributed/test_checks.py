"""Under each strategy a strict stop is recorded, and its resume finds the same step."""

import os
import signal
from functools import partial

import pytest
from support.training import At, Augmented, events, outcome, trainer
from support.zero import run_cases, zero
from torch import nn

import surefoot
from surefoot.group import join

STRATEGIES = {"ddp": "ddp", "fsdp": "fsdp", "zero1": zero(1), "zero3": zero(3)}


def model():
    return nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.2), nn.Linear(12, 2))


def straight_and_stopped(root, strategy):
    def fit(folder, *callbacks):
        options = {"strategy": strategy, "scheduler": "cosine", "strict": True}
        trainer(folder, model=model, callbacks=callbacks, **options).fit(Augmented(), steps=5)

    fit(root / "straight")
    with pytest.raises(surefoot.Stopped):
        fit(root / "stopped", At(2, lambda _: join().rank and os.kill(os.getpid(), signal.SIGTERM)))
    fit(root / "stopped")


def test_a_strict_stop_is_checked_under_each_strategy(tmp_path):
    cases = {
        name: partial(straight_and_stopped, tmp_path / name, strategy)
        for name, strategy in STRATEGIES.items()
    }
    assert run_cases(2, tmp_path, cases) == {name: [None, None] for name in cases}
    for name in cases:
        straight, stopped = tmp_path / name / "straight", tmp_path / name / "stopped"
        assert [(each["step"], each["same"]) for each in events(stopped, "check")] == [(3, True)]
        assert outcome(stopped) == outcome(straight)
