"""Quick steps are logged in groups. No line may be lost, or come late where that would matter."""

import time

import pytest
import torch
from support.processes import Child, die
from support.training import Crash, logged, logged_step

import surefoot
from surefoot.run import journal


@pytest.fixture(autouse=True)
def every_step_is_quick(monkeypatch):
    monkeypatch.setattr(journal, "_QUICK_SECONDS", 3600)


def loop(folder, each_step=lambda step: None, offset=0.0, **options):
    with surefoot.Run(folder, {"x": torch.zeros(1)}, progress=False, **options) as run:
        for step in run.steps(700):
            each_step(step)
            run.log(loss=step + offset)


def whole(steps):
    return [(step + 1, step) for step in range(steps)]


def test_lines_wait_only_well_after_a_checkpoint_and_never_for_long(tmp_path):
    late = []
    loop(tmp_path, lambda step: late.append(step - logged_step(tmp_path)), save_every=400)
    assert not any(late[:257]) and not any(late[400:657])
    assert max(late[257:400]) == max(late[657:]) == 31
    assert logged(tmp_path) == whole(700)


def test_a_slow_step_is_written_at_once_with_those_before_it(tmp_path, monkeypatch):
    def each_step(step):
        if step == 300:
            monkeypatch.setattr(journal, "_QUICK_SECONDS", 0.003)
            time.sleep(0.004)
        if step == 301:
            raise Crash(logged_step(tmp_path))

    with pytest.raises(Crash, match="301"):
        loop(tmp_path, each_step)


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
