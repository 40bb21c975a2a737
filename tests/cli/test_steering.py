"""`surefoot save`, `stop` and `set`, and cool-downs."""

import contextlib
import json
import shutil
import threading
import time

import pytest
import torch
from support import command
from support.distributed import Job, on_ranks
from support.processes import Child, wait_until
from support.s3 import BUCKET, S3
from support.training import (
    At,
    Augmented,
    Crash,
    contents,
    cross_entropy,
    events,
    kept,
    logged,
    logged_step,
    outcome,
    seeded,
    trainer,
)

import surefoot
from surefoot import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.report import history
from surefoot.run import control

HALVING = {"name": "StepLR", "step_size": 4, "gamma": 0.5}  # it builds on the last rate


def cli(*words):
    return command.surefoot(*words)


def rates(folder):
    return dict(logged(folder, "lr"))


def slowly(model, batch):
    time.sleep(0.02)
    return cross_entropy(model, batch)


def until(step):
    """A callback that leaves a run as a kill would, one step after a save."""
    return {"save_every": 1, "callbacks": [At(step + 1)]}


def begun(folder, step, **options):
    with pytest.raises(Crash):
        trainer(folder, **until(step), **options).fit(Augmented(), steps=12)


def own_loop(folder, steps, each=bool):
    model = seeded()
    with surefoot.Run(folder, {"model": model}, save_every=2, keep=1, progress=False) as run:
        for step in run.steps(steps):
            run.log(step_number=step)
            each(run)


def test_an_amendment_is_what_a_plain_loop_would_do(tmp_path):
    x, sgd = torch.ones(8, 3), {"name": "SGD", "lr": 0.1}

    def fit(steps):
        model = seeded(lambda: torch.nn.Linear(3, 1))
        job = trainer(
            tmp_path, lambda m, x: m(x).square().mean(), model, optimizer=sgd, scheduler=HALVING
        )
        job.fit(x, steps=steps)

    fit(2)
    assert "lr_scale=0.5 from step 3" in cli("set", tmp_path, "lr_scale=0.5").ok().out
    cli("set", tmp_path, "lr_scale=0.25", "skip=5,9-20", "--step", 7).ok()
    fit(24)

    model = seeded(lambda: torch.nn.Linear(3, 1))
    for step in range(1, 25):
        rate = 0.1 * 0.5 ** ((step - 1) // 4) * (1 if step < 3 else 0.5 if step < 7 else 0.25)
        assert rates(tmp_path)[step] == rate
        if step != 5 and not 9 <= step <= 20:
            model.zero_grad()
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=rate).step()
    torch.testing.assert_close(
        surefoot.load_weights(tmp_path), dict(model.state_dict()), rtol=0, atol=0
    )
    assert [each["step"] for each in events(tmp_path, "skip")] == [5, *range(9, 21)]
    assert "skip=9-20" in cli("status", tmp_path).ok().out
    cli("report", tmp_path, "--out", tmp_path.parent / "amended.html").ok()
    assert "mark-amend" in (tmp_path.parent / "amended.html").read_text()


def test_a_live_run_on_two_processes_that_is_amended_and_killed_equals_one_amended_at_first(
    tmp_path,
):
    live, planned = tmp_path / "live", tmp_path / "planned"

    def fit(folder, steps, loss=cross_entropy):
        job = trainer(folder, loss, scheduler={**HALVING, "gamma": 0.99}, save_every=7)
        return lambda rank: job.fit(Augmented(), steps=steps).step

    def job(*arguments):
        return Job(2, tmp_path / "logs", lambda rank: fit(*arguments)(rank))

    running = job(live, 10**6, slowly)
    try:
        wait_until(lambda: logged_step(live) > 3)
        cli("set", live, "lr_scale=0.3").ok()
        assert "surefoot branch" in cli("set", live, "skip=2").refused()
        [amendment] = surefoot.status(live)["amendments"]
        wait_until(lambda: logged_step(live) > amendment["step"])
    finally:
        running.kill()
    steps = logged_step(live) + 10
    job(live, steps).results()

    job(planned, 0).results()
    cli("set", planned, "lr_scale=0.3", "--step", amendment["step"]).ok()
    job(planned, steps).results()
    assert outcome(live) == outcome(planned)
    assert rates(live)[steps] == pytest.approx(0.003 * 0.99 ** ((steps - 1) // 4))


def test_save_and_stop_reach_two_processes(tmp_path):
    folder = tmp_path / "run"

    def work(rank):
        trainer(folder, slowly, save_every=2, keep=1).fit(Augmented(), steps=10**6)

    running = Job(2, tmp_path / "logs", work)
    try:
        wait_until(lambda: logged_step(folder))
        saved = int(cli("save", folder).ok().out.split()[2].rstrip(","))
        assert saved in RunFolder(folder).steps()
        wait_until(lambda: logged_step(folder) > saved + 6)
        said = cli("stop", folder).ok().out
        state = surefoot.status(folder)
        assert running.wait() == [75, 75]
    finally:
        running.kill()
    assert not state["live"] and kept(folder) == [saved, state["logged_step"]]
    assert (
        f"step {state['step']} " in said and events(folder, "stop")[0]["reason"] == "surefoot stop"
    )
    assert not list(folder.glob(".surefoot*"))
    for kind in ("save", "stop"):
        assert "No live job" in cli(kind, folder).refused()


def test_a_job_at_a_url_is_steered_with_one_request_for_each_look(monkeypatch):
    with contextlib.closing(S3()) as s3:
        for name, value in s3.environment().items():
            monkeypatch.setenv(name, value)
        url = f"s3://{BUCKET}/steered"

        def job():
            from aiobotocore.client import AioBaseClient

            from surefoot.folder import messages

            calls, call = [], AioBaseClient._make_api_call
            AioBaseClient._make_api_call = lambda *given: calls.append(given[1]) or call(*given)
            trainer(url).fit(Augmented(), steps=1)
            calls.clear()
            messages.waiting(RunFolder(url))
            assert calls == ["ListObjectsV2"] and control.URL_SECONDS >= 10
            control.URL_SECONDS = 0.3
            trainer(url, slowly).fit(Augmented(), steps=10**6)

        def steer():
            def is_training():
                with contextlib.suppress(SurefootError):
                    return surefoot.status(url)["target"].get("steps") == 10**6

            wait_until(lambda: is_training() or time.sleep(0.3))
            from surefoot.cli import main

            for words in (["set", url, "lr_scale=0.5"], ["save", url], ["stop", url]):
                assert main(words) == 0
            state = surefoot.status(url)
            assert state["metrics"]["lr"] == 0.005 and len(state["checkpoints"]) >= 3
            assert main(["set", url, f"skip={state['step'] + 1}"]) == 0
            assert len(surefoot.status(url)["amendments"]) == 2

        running = Child(job)  # s3fs does not survive a fork, so this process never uses it
        try:
            assert Child(steer).wait() == 0
            assert running.wait() == 75
        finally:
            running.kill()


def test_save_from_code_keeps_a_step_for_good(tmp_path):
    own_loop(tmp_path / "run", 9, lambda run: run.step == 2 and run.save())
    saving = At(3, lambda job: job.save())
    job = trainer(tmp_path / "fit", callbacks=[saving], save_every=2, keep=1)
    job.fit(Augmented(), steps=9)
    with pytest.raises(SurefootError, match="under way"):
        job.save()
    assert kept(tmp_path / "run") == kept(tmp_path / "fit") == [3, 9]


def test_a_request_that_nobody_waits_for_does_not_stop_the_next_start(tmp_path):
    begun(tmp_path, 2)
    (tmp_path / ".surefoot-request-stop-0123456789abcdef").write_text("")
    assert trainer(tmp_path, slowly).fit(Augmented(), steps=30).step == 30
    wait_until(lambda: "surefoot-inbox" not in [each.name for each in threading.enumerate()])


def test_an_amendment_of_the_step_that_a_strict_stop_recorded_raises_no_alarm(tmp_path):
    with pytest.raises(surefoot.Stopped):
        trainer(tmp_path, strict=True, max_time=1e-9).fit(Augmented(), steps=5)
    cli("set", tmp_path, "lr_scale=0.5").ok()
    trainer(tmp_path, strict=True).fit(Augmented(), steps=5)
    assert rates(tmp_path)[2] == 0.005
    assert "step 2 is unchecked: amendments" in cli("status", tmp_path).out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["lr_scale=0.5", "--step", 4], "surefoot branch"),
        (["lr_scale=0.5", "skip=3-9"], "Step 3 is past"),
        (["lr_scale=0"], "above 0"),
        (["lr_scale=nan"], "above 0"),
        (["lr_scal=1"], "Did you mean 'lr_scale'"),
        (["skip=9-7"], "as in 120"),
        (["skip=9", "--step", 7], "Leave out --step"),
        (["lr_scale=1", "--step", 0], "first is 1"),
    ],
)
def test_a_refused_amendment_changes_nothing(tmp_path, words, said):
    begun(tmp_path, 4)
    before = contents(tmp_path)
    assert said in cli("set", tmp_path, *words).refused()
    assert contents(tmp_path) == before


def test_a_scale_replaces_one_that_is_still_to_come(tmp_path):
    begun(tmp_path, 2)
    cli("set", tmp_path, "lr_scale=0.1", "--step", 9).ok()
    assert "replaces lr_scale=0.1 from step 9" in cli("set", tmp_path, "lr_scale=0.5").ok().out
    assert "extend" not in cli("set", tmp_path, "lr_scale=0.2", "--step", 11).ok().out
    assert "ends at step 12" in cli("set", tmp_path, "skip=9000").ok().out
    trainer(tmp_path).fit(Augmented(), steps=12)
    assert list(rates(tmp_path).values()) == [0.01] * 2 + [0.005] * 8 + [0.002] * 2
    marked = [
        each
        for each in history.read_histories([str(tmp_path)])[0].events
        if each["event"] == "amend"
    ]
    assert [each["step"] for each in marked] == [3, 11, 9000]


def test_only_a_trainers_run_is_amended(tmp_path):
    own_loop(tmp_path, 2)
    assert "surefoot.Trainer" in cli("set", tmp_path, "lr_scale=0.5").refused()


@pytest.mark.parametrize("listed", [None, [3], [{"step": 5, "lr_scale": -1}], [{"step": 5}]])
def test_damaged_amendments_stop_a_resume(tmp_path, listed):
    begun(tmp_path, 2)
    (tmp_path / "amendments.json").write_text(json.dumps({"format": 1, "amendments": listed}))
    with pytest.raises(SurefootError, match=r"amendments\.json is damaged"):
        trainer(tmp_path).fit(Augmented(), steps=12)
    assert surefoot.status(tmp_path)["damaged"][0]["file"] == "amendments.json"


def test_a_branch_applies_its_parents_amendments_and_a_fresh_run_does_not(tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    begun(parent, 2)
    cli("set", parent, "lr_scale=0.5", "skip=8").ok()
    trainer(parent, keep_every=5).fit(Augmented(), steps=12)
    cli("set", parent, "skip=8").ok()  # the same again
    assert "skip=8" in cli("branch", parent, "--step", 5, "--out", child).ok().out
    trainer(child).fit(Augmented(), steps=12)
    assert outcome(child)["tensors"] == outcome(parent)["tensors"]
    trainer(parent, fresh=True).fit(Augmented(), steps=12)
    assert set(rates(parent).values()) == {0.01}


@pytest.mark.parametrize("scheduler", [None, {"name": "cosine", "floor": 0.5}, HALVING])
def test_a_cool_down_takes_its_parents_rates_to_0_and_ends(tmp_path, scheduler):
    def fit(name, steps=12, **options):
        trainer(tmp_path / name, scheduler=scheduler, **options).fit(Augmented(), steps=steps)

    fit("parent", keep_every=6)
    made = cli("branch", tmp_path / "parent", "--step", 6, "--cooldown", 4, "--out", tmp_path / "a")
    assert "ends with the cool-down" in made.ok().out
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    fit("a", steps=10, keep_every=8)  # the script's length does not count
    stable = rates(tmp_path / "parent")
    assert rates(tmp_path / "a") == pytest.approx(
        {s: stable[s] * (11 - s) / 4 for s in range(7, 11)}
    )
    with pytest.raises(Crash):
        fit("b", **until(8))
    fit("b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    surefoot.branch(tmp_path / "a", tmp_path / "c", step=8, cooldown=2)
    fit("c", steps=99)
    assert rates(tmp_path / "c") == pytest.approx({9: stable[9], 10: stable[10] / 2})


def test_a_cool_down_may_follow_a_runs_last_step_unless_its_rate_is_0(tmp_path):
    for name in ("constant", "linear"):
        trainer(tmp_path / name, scheduler=name).fit(Augmented(), epochs=1)
        surefoot.branch(tmp_path / name, tmp_path / f"{name}-cool", cooldown=2)
    trainer(tmp_path / "constant-cool", scheduler="constant").fit(Augmented(), epochs=1)
    assert rates(tmp_path / "constant-cool") == {7: 0.01, 8: 0.005}
    with pytest.raises(SurefootError, match="rate of 0 after 6 steps, and the cool-down"):
        trainer(tmp_path / "linear-cool", scheduler="linear").fit(Augmented(), epochs=1)


def test_a_branch_says_when_its_rate_changes_and_never_trains_at_0(tmp_path, caplog):
    trainer(tmp_path / "a", scheduler="constant", keep_every=6).fit(Augmented(), steps=12)
    surefoot.branch(tmp_path / "a", tmp_path / "b", step=6)
    spent = {"name": "LinearLR", "start_factor": 1.0, "end_factor": 0.0, "total_iters": 4}
    with pytest.raises(SurefootError, match="rate of step 7 would be 0"):
        trainer(tmp_path / "b", scheduler=spent).fit(Augmented(), steps=12)
    trainer(tmp_path / "b", scheduler="linear").fit(Augmented(), steps=12)
    assert "the rate goes from 0.01 to 0.005" in caplog.text


def test_a_branch_may_warm_up_from_0_and_an_own_loop_may_not_stay_there(tmp_path):
    def schedule(factor):
        return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def loop(folder, factor, steps):
        model = seeded()
        optimizer = torch.optim.SGD(model.parameters())
        state = {"model": model, "optimizer": optimizer, "scheduler": schedule(factor)(optimizer)}
        with surefoot.Run(folder, state, progress=False) as run:
            for _ in run.steps(steps):
                optimizer.step()
                state["scheduler"].step()

    trainer(tmp_path / "a").fit(Augmented(), steps=2)
    surefoot.branch(tmp_path / "a", tmp_path / "b")
    trainer(tmp_path / "b", scheduler=schedule(lambda k: k / 2)).fit(Augmented(), steps=4)
    assert rates(tmp_path / "b") == {3: 0, 4: 0.005}
    surefoot.branch(tmp_path / "a", tmp_path / "idle")
    with pytest.raises(SurefootError, match=r"step 4 would be 0.*only for one step"):
        trainer(tmp_path / "idle", scheduler=schedule(lambda k: k >= 3)).fit(Augmented(), steps=9)

    loop(tmp_path / "c", lambda k: 1, 4)
    surefoot.branch(tmp_path / "c", tmp_path / "d")
    with pytest.raises(SurefootError, match="rate of 0 or below"):
        loop(tmp_path / "d", lambda k: 1 - k / 2, 6)


def test_the_error_of_any_process_is_recorded_until_the_run_goes_on(tmp_path):
    folder = tmp_path / "run"

    def work(rank):
        def loss(model, batch, info):
            if (rank, info.step) == (1, 3):
                raise torch.OutOfMemoryError("no \x1b[31mmemory")
            return cross_entropy(model, batch)

        trainer(folder, loss).fit(Augmented(), steps=6)

    assert all(Job(2, tmp_path / "logs", work).wait())
    shown = cli("status", folder).ok().out
    assert "after step 3 on rank 1: OutOfMemoryError: no" in shown and "\x1b" not in shown
    on_ranks(2, tmp_path / "logs", lambda rank: trainer(folder).fit(Augmented(), steps=6).step)
    assert surefoot.status(folder)["crash"] is None
    assert events(folder, "crash")[-1]["rank"] == 1
