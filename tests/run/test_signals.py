"""Real signals, time limits and the watchdog."""

import os
import signal
import time

import pytest
import torch
from support.processes import Child, wait_until
from support.training import At, Augmented, cross_entropy, kept, outcome, seeded, trainer

import surefoot


def looping(folder, during=lambda run: None, workers=0, **options):
    model = seeded()
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state=state, seed=0, **options) as run:
        for batch in run.batches(Augmented(), 8, steps=12, workers=workers):
            during(run)
            loss = cross_entropy(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
        (folder.parent / f"{folder.name}.after").touch()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_signal_to_the_whole_group_finishes_the_step_and_saves(tmp_path, number, workers):
    def send(run):
        if run.step == 3:
            os.killpg(0, number)
            time.sleep(0.05)

    assert Child(looping, tmp_path / "b", send, workers).wait() == 128 + number
    assert kept(tmp_path / "b") == [0, 4]
    assert not (tmp_path / "b.after").exists()
    looping(tmp_path / "b")
    looping(tmp_path / "a")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_the_trainer_stops_on_a_signal_and_gives_the_handlers_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    job = trainer(tmp_path, callbacks=[At(3, lambda _: signal.raise_signal(signal.SIGTERM))])
    with pytest.raises(surefoot.Stopped) as stop:
        job.fit(Augmented(), steps=9)
    assert (stop.value.code, kept(tmp_path)) == (143, [0, 3])
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def hang(run):
        if run.step == 2:
            signal.raise_signal(signal.SIGINT)
            (tmp_path / "hung").touch()
            time.sleep(600)

    child = Child(looping, tmp_path / "run", hang)
    wait_until((tmp_path / "hung").exists)
    child.send(signal.SIGINT)
    assert child.wait(60) != 0
    assert kept(tmp_path / "run") == [0]


def test_each_start_makes_progress_before_its_time_limit(tmp_path):
    statuses = [Child(looping, tmp_path / "b", max_time="0.001s").wait() for _ in range(12)]
    assert statuses == [75] * 11 + [0]
    looping(tmp_path / "a")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_the_watchdog_ends_a_hung_step_and_shows_where(tmp_path, capfd):
    def wait_for_ever(run):
        if run.step == 2:
            time.sleep(600)

    assert Child(looping, tmp_path / "run", wait_for_ever, watchdog="2s").wait(60) == 1
    assert "wait_for_ever" in capfd.readouterr().err
