"""A step's line is written when the step ends, and none is lost to a crash or a kill."""

import pytest
import torch
from support.processes import Child, die
from support.training import Crash, logged, logged_step

import surefoot


def loop(folder, each_step=lambda step: None, offset=0.0, **options):
    with surefoot.Run(folder, {"x": torch.zeros(1)}, progress=False, **options) as run:
        for step in run.steps(700):
            each_step(step)
            run.log(loss=step + offset)


def whole(steps):
    return [(step + 1, step) for step in range(steps)]


def test_no_line_comes_late(tmp_path):
    late = []
    loop(tmp_path, lambda step: late.append(step - logged_step(tmp_path)), save_every=400)
    assert not any(late)
    assert logged(tmp_path) == whole(700)


def test_an_exception_loses_no_line(tmp_path):
    def each_step(step):
        if step == 300:
            raise Crash

    with pytest.raises(Crash):
        loop(tmp_path, each_step)
    assert logged(tmp_path) == whole(300)


@pytest.mark.parametrize("killed_at", [402, 690])
def test_after_a_kill_the_log_is_whole_and_the_replay_is_checked(tmp_path, killed_at):
    def killed(folder):
        loop(
            folder, lambda step: step == killed_at and die(), save_every=400, background_save=False
        )

    for name in ("same", "changed"):
        assert Child(killed, tmp_path / name).wait() == -9
    loop(tmp_path / "same")
    assert logged(tmp_path / "same") == whole(700)
    with pytest.warns(RuntimeWarning, match="replay of step 401"):
        loop(tmp_path / "changed", offset=0.5)
