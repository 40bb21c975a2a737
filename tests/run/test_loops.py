"""What each form of the loop promises about steps, saves and the log."""

import logging
import threading
import time
import warnings

import pytest
import torch
from support.training import Crash, contents, events, kept, lines, logged, outcome, seeded
from torch import nn
from torch.utils.data import TensorDataset

import surefoot
from surefoot import Run, SurefootError
from surefoot.checkpoint.writer import Saver

DATA = TensorDataset(torch.arange(40.0).reshape(10, 4) / 40)


def counting(folder, **options):
    counts = {"steps": 0, "epochs": 0}
    return Run(folder, state={"counts": counts}, seed=0, progress=False, **options), counts


def test_step_counts_finished_steps_and_the_log_counts_from_one(tmp_path):
    run, _ = counting(tmp_path, save_every=2, keep=9)
    with run:
        for index, _ in enumerate(run.batches(DATA, 4, steps=5)):
            assert (run.step, run.epoch) == (index, index // 3)
            run.log(seen=index)
            run.log({"a/b": torch.tensor([0.5])})
        assert run.step == 5
        assert surefoot.status(tmp_path)["finished"]  # before the block is left
    assert lines(tmp_path) == [{"step": n + 1, "seen": n, "a/b": 0.5} for n in range(5)]
    assert kept(tmp_path) == [0, 2, 4, 5]


def test_a_finished_run_says_so_yields_nothing_and_changes_nothing(tmp_path, caplog):
    def job():
        run, counts = counting(tmp_path)
        with run:
            run.log(before=1)
            for _ in run.steps(4):
                counts["steps"] += 1
            run.log(after=2)
        return counts["steps"]

    assert job() == 4
    before = contents(tmp_path)
    with caplog.at_level(logging.INFO, "surefoot"):
        assert job() == 4
    assert "already finished" in caplog.text
    assert contents(tmp_path) == before
    assert lines(tmp_path) == [{"step": 0, "before": 1}, {"step": 4, "after": 2}]
    run, _ = counting(tmp_path)
    with run:
        run.log(test=3)
    assert logged(tmp_path, "test") == [(4, 3)]


@pytest.mark.parametrize("crash_step", range(9))
@pytest.mark.parametrize("save_every", [1, "epoch"])
def test_the_code_after_the_inner_loop_takes_effect_once(tmp_path, crash_step, save_every):
    def job(crash_at):
        run, counts = counting(tmp_path, save_every=save_every)
        with run:
            for epoch in run.epochs(3):
                run.log(began=epoch)
                for _ in run.batches(DATA, 4):
                    counts["steps"] += 1
                    if run.step == crash_at and run.step % 3 < 2:
                        raise Crash
                counts["epochs"] += 1
                run.log(ended=epoch)
                if run.step == crash_at:
                    raise Crash
        return counts

    with pytest.raises(Crash):
        job(crash_step)
    assert job(None) == {"steps": 9, "epochs": 3}
    assert logged(tmp_path, "began") == [(1, 0), (4, 1), (7, 2)]
    assert logged(tmp_path, "ended") == [(3, 0), (6, 1), (9, 2)]


def test_stop_finishes_the_run_and_a_rerun_does_nothing(tmp_path):
    for _ in range(2):
        run, counts = counting(tmp_path)
        with run:
            for _ in run.epochs(5):
                for _ in run.batches(DATA, 4):
                    counts["steps"] += 1
                    if run.step == 3:
                        run.stop()
                counts["epochs"] += 1
        assert (run.step, counts) == (4, {"steps": 4, "epochs": 2})
        assert surefoot.status(tmp_path)["finished"]


def test_a_second_loop_shows_the_epoch_form(tmp_path):
    run, _ = counting(tmp_path)
    with pytest.raises(SurefootError, match=r"for epoch in run\.epochs"), run:
        for _ in range(2):
            list(run.batches(DATA, 4))


def test_data_may_change_from_epoch_to_epoch(tmp_path):
    def job(crash_at):
        run, counts = counting(tmp_path, save_every=1)
        with run:
            for epoch in run.epochs(3):
                for _ in run.batches(DATA, [2, 4, 5][epoch]):
                    counts["steps"] += 1
                    if run.step == crash_at:
                        raise Crash
        return counts["steps"]

    for step in (2, 6, 8):
        with pytest.raises(Crash):
            job(step)
    assert job(None) == 5 + 3 + 2


def accumulating(folder, every, *, crash_at=None, save_every=5, steps=14):
    model = seeded(lambda: nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with Run(folder, state=state, seed=0, save_every=save_every, keep=99, progress=False) as run:
        for (x,) in run.batches(DATA, 4, steps=steps):
            model(x).square().mean().backward()
            if (run.step + 1) % every == 0:
                optimizer.step()
                optimizer.zero_grad()
            if run.step == crash_at:
                raise Crash


def test_a_due_save_waits_for_the_optimizer(tmp_path):
    accumulating(tmp_path, 4)
    assert kept(tmp_path) == [0, 8, 12, 14]


def test_gradients_that_outlast_the_wait_are_saved(tmp_path):
    accumulating(tmp_path / "a", 100, steps=100)
    with pytest.raises(Crash):
        accumulating(tmp_path / "b", 100, steps=100, crash_at=90)
    assert kept(tmp_path / "b") == [0, 69]
    accumulating(tmp_path / "b", 100, steps=100)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_a_run_that_ended_amid_accumulation_is_extended_exactly(tmp_path):
    accumulating(tmp_path / "a", 4, steps=16)
    accumulating(tmp_path / "b", 4, steps=14)
    accumulating(tmp_path / "b", 4, steps=16)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_gan_with_stale_gradients_saves_on_time_and_resumes_exactly(tmp_path, clears_first):
    def job(folder, crash_at=None):
        maker, judge = seeded(lambda: (nn.Linear(2, 4), nn.Linear(4, 1)))
        both = [torch.optim.Adam(each.parameters(), lr=0.1) for each in (maker, judge)]
        state = {"model": maker, "judge": judge, "optimizers": both}
        with Run(folder, state=state, seed=0, save_every=3, keep=9, progress=False) as run:
            for (real,) in run.batches(DATA, 4, steps=10):
                fake = maker(torch.randn(4, 2))
                if clears_first:
                    both[1].zero_grad()
                (judge(fake.detach()).mean() - judge(real).tanh().mean()).backward()
                both[1].step()
                both[1].zero_grad()
                judge(fake).neg().mean().backward()  # leaves gradients on the judge
                both[0].step()
                both[0].zero_grad()
                if run.step == crash_at:
                    raise Crash

    job(tmp_path / "a")
    with pytest.raises(Crash):
        job(tmp_path / "b", 7)
    job(tmp_path / "b")
    assert kept(tmp_path / "b") == [0, 3, 6, 9, 10]
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_layers_unfrozen_on_the_way_stay_unfrozen_after_a_resume(tmp_path):
    def job(folder, crash_at=None):
        model = seeded(
            lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
        )
        optimizer = torch.optim.Adam(model[1].parameters())
        with Run(
            folder, state={"model": model, "optimizer": optimizer}, seed=0, save_every=2
        ) as run:
            for (x,) in run.batches(DATA, 4, steps=8):
                if run.step == 3:
                    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                if run.step == crash_at:
                    raise Crash

    job(tmp_path / "a")
    with pytest.raises(Crash):
        job(tmp_path / "b", 6)
    job(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.parametrize("registered", [True, False])
def test_the_replay_check_finds_unregistered_state(tmp_path, registered):
    def job(crash_at=None):
        average = torch.zeros(())
        state = {"counts": {}, "average": average if registered else None}
        with Run(tmp_path, state=state, seed=0, save_every=4) as run:
            for step in run.steps(9):
                run.log(loss=average.lerp_(torch.rand(()), 0.5))
                if step == crash_at:
                    raise Crash

    with pytest.raises(Crash):
        job(7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job()
    assert [" step 5 " in str(each.message) for each in caught] == ([] if registered else [True])
    assert len(events(tmp_path, "replay_mismatch")) == (not registered)
    assert events(tmp_path, "resume")[0]["lost_steps"] == 3


def test_best_is_saved_when_it_is_logged_and_outlives_keep(tmp_path):
    weight = torch.zeros(1)
    with Run(tmp_path, state={"model": {"w": weight}}, keep=1, best="max:score") as run:
        for step in run.steps(6):
            weight += 1
            run.log(score=[1, 5, float("nan"), 5, 2, 3][step])
    assert kept(tmp_path) == [2, 6]
    assert surefoot.load_weights(tmp_path, "best")["w"] == 2
    assert surefoot.load_weights(tmp_path)["w"] == 6


def test_non_finite_state_is_never_committed_and_its_start_is_named(tmp_path):
    model = nn.Linear(4, 1)
    model.register_buffer("mask", torch.tensor(-torch.inf))  # non-finite from the start: allowed
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = Run(tmp_path, state={"model": model, "optimizer": optimizer}, save_every=2)
    with (
        pytest.raises(SurefootError, match=r"model/weight.*began at step 6.*samples") as error,
        run,
    ):
        for (x,) in run.batches(DATA, 4, steps=20):
            loss = model(x * (torch.nan if run.step == 5 else 1)).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    assert error.value.exit_status == 1
    assert kept(tmp_path)[-1] == 4


@pytest.mark.parametrize("steps", [6, 20])
def test_non_finite_state_is_caught_at_the_save_when_no_loss_is_logged(tmp_path, steps):
    weight = torch.ones(3)
    run = Run(tmp_path, state={"weight": weight}, save_every=4)
    with pytest.raises(SurefootError, match=r"weight is not finite.*after step 4"), run:
        for step in run.steps(steps):
            weight /= 5 - step
    assert kept(tmp_path) == [0, 4]


def test_evaluate_weighs_batches_by_their_samples(tmp_path):
    run, _ = counting(tmp_path)
    with run:
        result = run.evaluate(DATA, lambda batch: {"mean": batch[0].mean()}, batch_size=3)
    assert result == {"mean": pytest.approx(DATA.tensors[0].mean().item())}


@pytest.mark.parametrize("values", [{"step": 3}, {"logits": torch.ones(2)}, {"model": object()}])
def test_what_cannot_be_logged_is_named(tmp_path, values):
    run, _ = counting(tmp_path)
    with run, pytest.raises(SurefootError, match=next(iter(values))):
        run.log(**values)


@pytest.mark.parametrize("save_every", ["0.001s", "auto"])
def test_saves_by_time(tmp_path, save_every, monkeypatch):
    monkeypatch.setattr("surefoot.run.save_policy._PRIOR_SECONDS", 1e-9)
    run, _ = counting(tmp_path, save_every=save_every)
    with run:
        for _ in run.steps(10**7):
            if len(events(tmp_path, "checkpoint")) > 3:
                run.stop()
    assert run.step < 10**7


def test_no_automatic_save_is_due_while_the_last_is_being_written(tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.run.save_policy._PRIOR_SECONDS", 1e-9)
    write, released, writes = Saver._write, threading.Event(), []

    def slowly(self, *arguments):
        writes.append(1)
        assert len(writes) == 1 or released.wait(30)
        return write(self, *arguments)

    monkeypatch.setattr(Saver, "_write", slowly)
    run, _ = counting(tmp_path, save_every="auto")
    steps_meanwhile = 0
    with run:
        for _ in run.steps(10**7):
            time.sleep(0.01)
            steps_meanwhile += len(writes) == 2
            if steps_meanwhile == 100:
                released.set()
                run.stop()
    assert len(writes) == 3


@pytest.mark.parametrize("crash_at", [1, 2, 5])
def test_gradients_that_the_loop_keeps_after_an_update_are_saved(tmp_path, crash_at):
    def job(folder, crash_at=None):
        model = seeded(lambda: nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Run(folder, {"model": model, "optimizer": optimizer}, seed=0, save_every=1) as run:
            for (x,) in run.batches(DATA, 4, steps=8):
                if run.step == crash_at:
                    raise Crash
                if run.step % 4 == 0:
                    optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

    job(tmp_path / "a")
    with pytest.raises(Crash):
        job(tmp_path / "b", crash_at)
    job(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.parametrize("crash_at", [4, 5, 6])
def test_a_loop_may_begin_to_keep_its_gradients_part_of_the_way(tmp_path, crash_at):
    def job(folder, crash_at=None):
        model = seeded(lambda: nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = {"model": model, "optimizer": optimizer}
        with Run(folder, state, seed=0, save_every=1, progress=False) as run:
            for step in run.steps(8):
                if step == crash_at:
                    raise Crash
                model(torch.randn(4)).square().sum().backward()
                optimizer.step()
                if step < 3:
                    optimizer.zero_grad()

    job(tmp_path / "a")
    with pytest.raises(Crash):
        job(tmp_path / "b", crash_at)
    job(tmp_path / "b")
    assert (
        surefoot.status(tmp_path / "b")["fingerprint"]
        == surefoot.status(tmp_path / "a")["fingerprint"]
    )
