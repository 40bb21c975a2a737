"""A resume redoes a recorded step, and says what it finds. A sound loop hears no alarm."""

import json
import os
import signal
import warnings
from contextlib import nullcontext, suppress

import pytest
import torch
from support.distributed import run_cases
from support.lapses import STEPS, Job
from support.processes import Child, die
from support.training import At, Augmented, Crash, events, kept, lines, outcome, trainer
from torch.optim import lr_scheduler

import surefoot
from surefoot.folder.folder import RunFolder
from surefoot.group import join

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def crash(run, step=10):
    if run.step == step:
        raise Crash


def terminate(run):
    if run.step == 5:
        os.kill(os.getpid(), signal.SIGTERM)


def crashed(folder, job=None, **options):
    with pytest.raises(Crash):
        (job or Job()).train(folder, crash, **options)


def checks(folder):
    return [(each["step"], each["same"]) for each in events(folder, "check")]


def verdict(folder):
    return RunFolder(folder).read_info()["check"]


def changed():
    job = Job()
    job.output = lambda x: job.model(x) + 1
    return job


def test_a_kill_right_after_the_recorded_step_is_checked(tmp_path):
    def each(run):
        if run.step == 9:
            run._session.checkpoints.wait()
            die()

    assert Child(Job().train, tmp_path, each).wait() == -9
    Job().train(tmp_path)
    assert checks(tmp_path) == [(9, True)]
    assert verdict(tmp_path) == {"step": 9, "same": True}


@pytest.fixture
def slow_steps(monkeypatch):
    monkeypatch.setattr("surefoot.run.checks._LONGEST_EXTRA_STEP_SECONDS", 0)


def test_a_stop_after_a_slow_step_takes_no_further_one(tmp_path, slow_steps):
    seen = []
    with pytest.raises(surefoot.Stopped):
        Job().train(tmp_path, lambda run: (seen.append(run.step), terminate(run)))
    Job().train(tmp_path)
    assert (seen[-1], checks(tmp_path)) == (5, [])
    assert "failures" not in RunFolder(tmp_path).read_info()
    assert events(tmp_path, "resume")[0]["check"] == "unchecked"
    assert "no record" in verdict(tmp_path)["unchecked"]


@pytest.mark.lapse
@pytest.mark.parametrize("same", [True, False])
def test_the_step_after_an_unchecked_resume_is_recorded(tmp_path, same, slow_steps):
    with pytest.raises(surefoot.Stopped):
        Job().train(tmp_path, terminate)
    with pytest.raises(Crash):
        Job().train(tmp_path, lambda run: crash(run, 7))
    with nullcontext() if same else pytest.raises(surefoot.SurefootError):
        (Job() if same else changed()).train(tmp_path)
    assert checks(tmp_path) == [(7, same)]


class Boxed:
    def __init__(self, rows):
        self.parts, self.handle = {"x": torch.stack(rows)}, object()


class Slotted:
    __slots__ = ("x",)

    def __init__(self, rows):
        self.x = torch.stack(rows)


def on_batches(folder, data, crash_at=None, **loading):
    with surefoot.Run(folder, {"s": {}}, save_every=4, background_save=False) as run:
        for _ in run.batches(data, 2, steps=8, **loading):
            crash(run, crash_at)


@pytest.mark.lapse
@pytest.mark.parametrize("kind", [Boxed, Slotted])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_batch_of_the_users_own_class_counts_by_its_tensors(tmp_path, kind, shift):
    with pytest.raises(Crash):
        on_batches(tmp_path, list(torch.eye(8)), 6, collate_fn=kind)
    with suppress(surefoot.SurefootError):
        on_batches(
            tmp_path,
            list(torch.eye(8)),
            collate_fn=lambda rows: kind([*(rows[0] + shift, rows[1])]),
        )
    assert verdict(tmp_path).get("first") == ("batch" if shift else None)


def test_a_scratch_path_in_the_batch_is_no_difference(tmp_path):
    with pytest.raises(Crash):
        on_batches(tmp_path, ["/scratch/1/a.wav"] * 8, 6)
    on_batches(tmp_path, ["/scratch/2/a.wav"] * 8)
    assert checks(tmp_path) == [(5, True)]


def test_a_clean_stop_takes_one_step_for_its_record_alone(tmp_path):
    seen = []
    with pytest.raises(surefoot.Stopped) as stop:
        Job().train(tmp_path, lambda run: (seen.append(run.step), terminate(run)))
    assert (stop.value.code, seen[-1], kept(tmp_path)[-1]) == (143, 6, 6)
    assert lines(tmp_path)[-1]["step"] == events(tmp_path, "stop")[0]["step"] == 6
    Job().train(tmp_path)
    assert checks(tmp_path) == [(7, True)]


@pytest.mark.parametrize("stop_at", [3, 6, 11])
def test_clean_stops_of_a_trainer_end_on_the_same_bits(tmp_path, stop_at):
    def fit(folder, *callbacks):
        job = trainer(folder, callbacks=callbacks, best="min:loss", eval_every=4)
        job.fit(Augmented(), Augmented(8), epochs=2)

    fit(tmp_path / "a")
    with pytest.raises(surefoot.Stopped):
        fit(tmp_path / "b", At(stop_at, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    assert kept(tmp_path / "b")[-1] == stop_at
    fit(tmp_path / "b")
    assert checks(tmp_path / "b") == [(stop_at + 1, True)]
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


@pytest.mark.lapse
def test_a_failed_check_stops_the_run_until_its_cause_is_gone(tmp_path):
    crashed(tmp_path)
    for _ in range(2):
        with pytest.raises(surefoot.SurefootError, match=r"What differs: model/0\.weight, optim"):
            changed().train(tmp_path)
        assert verdict(tmp_path)["same"] is False
    Job().train(tmp_path)
    assert checks(tmp_path) == [(9, False), (9, False), (9, True)]
    assert verdict(tmp_path)["same"] is True


@pytest.mark.lapse
def test_a_difference_that_was_trained_on_stays_the_verdict(tmp_path):
    crashed(tmp_path)
    with pytest.warns(RuntimeWarning, match="replay of step 9"), pytest.raises(Crash):
        changed().train(tmp_path, lambda run: crash(run, 14), strict=False)
    changed().train(tmp_path)
    assert checks(tmp_path) == [(9, False), (13, True)]
    assert (verdict(tmp_path)["step"], verdict(tmp_path)["same"]) == (9, False)


@pytest.mark.lapse
def test_a_restore_that_differs_stops_the_run_or_is_level_3(tmp_path):
    class Forgetful:
        def __init__(self):
            self.count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            pass

    def job():
        job = Job()
        job.state["counter"] = counter = Forgetful()
        job.after_update = lambda run: setattr(counter, "count", run.step)
        return job

    crashed(tmp_path, job())
    with pytest.raises(surefoot.SurefootError, match=r"was saved: counter/count.*surefoot accept"):
        job().train(tmp_path)
    with pytest.warns(RuntimeWarning, match="not what was saved"):
        job().train(tmp_path, strict=False)
    assert surefoot.status(tmp_path)["caveat"] == "failed its check at step 9"
    assert [each["level"] for each in events(tmp_path, "resume")] == [3]


def test_a_level_2_resume_is_unchecked(tmp_path):
    crashed(tmp_path)
    job = Job()
    job.model.double()
    job.output = lambda x: job.model(x.double())
    job.train(tmp_path)
    assert (checks(tmp_path), verdict(tmp_path)["unchecked"]) == ([], "the resume is level 2")


def test_a_longer_run_may_change_the_step(tmp_path):
    def job(steps):
        job = Job()
        job.batches = lambda run: run.batches(job.data, 4, steps=steps)
        job.output = lambda x: job.model(x) / steps
        return job

    crashed(tmp_path, job(STEPS))
    job(2 * STEPS).train(tmp_path)
    assert (checks(tmp_path), verdict(tmp_path)["unchecked"].split()[0]) == ([], "target")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format":1,"records":{}}', b"\xff" * 9])
def test_a_damaged_record_costs_only_the_check(tmp_path, content):
    crashed(tmp_path)
    (tmp_path / "checks.json").write_bytes(content)
    Job().train(tmp_path)
    assert verdict(tmp_path)["unchecked"]


def test_the_record_serves_a_resume_that_falls_back(tmp_path):
    crashed(tmp_path)
    (tmp_path / "checkpoints/step-00000008/manifest.json").write_text("{}")
    Job().train(tmp_path)
    assert checks(tmp_path) == [(5, True)]


def test_a_run_at_a_url_is_checked(tmp_path):
    url = f"memory://{tmp_path.name}"
    crashed(url)
    Job().train(url)
    assert verdict(url) == {"step": 9, "same": True}


@pytest.mark.lapse
def test_a_lapse_on_one_process_stops_them_all(tmp_path):
    def resumed(folder, spoiled):
        def train(again):
            own = {"total": 0}
            with surefoot.Run(folder, {"own": own}, save_every=4) as run:
                for _ in run.steps(12):
                    own["total"] += 2 if again and join().rank == spoiled else 1
                    again or crash(run)

        with pytest.raises(Crash):
            train(again=False)
        train(again=True)
        return checks(folder)

    cases = {
        "sound": lambda: resumed(tmp_path / "a", -1),
        "not": lambda: resumed(tmp_path / "b", 1),
    }
    results = run_cases(2, tmp_path, cases)
    assert results["sound"] == [[[9, True]]] * 2
    assert all("What differs: own/total." in each["message"] for each in results["not"])


# Loops that look like a lapse, and are none.


def plain_sgd_outside_state(job):
    job.optimizer = torch.optim.SGD(job.model.parameters(), 0.1)
    del job.state["optimizer"]


def an_optimizer_within_each_step(job):
    def perturbed(x):
        delta = torch.zeros_like(x, requires_grad=True)
        inner = torch.optim.Adam([delta])
        for _ in range(2):
            (delta.grad,) = torch.autograd.grad(job.model(x + delta).sum(), delta)
            inner.step()
        return job.model(x + delta.detach())

    job.output = perturbed


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def everything_in_wrappers(job):
    scheduler = lr_scheduler.StepLR(job.optimizer, 3)
    job.state = {"model": Wrapper(job.model), "optimizer": job.optimizer, "lr": Wrapper(scheduler)}
    job.after_update = lambda run: scheduler.step()


def an_optimizer_in_a_wrapper(job):
    job.state["optimizer"] = Wrapper(job.optimizer)


def a_rate_computed_from_the_step(job):
    job.optimizer.param_groups[0]["initial_lr"] = 0.02
    job.after_update = lambda run: job.optimizer.param_groups[0].update(lr=0.02 / (run.step + 1))


def a_scheduler_that_never_steps(job):
    job.unused = lr_scheduler.StepLR(job.optimizer, 3)


def a_first_batch_that_is_skipped(job):
    def skipping(run, plain=job.batches):
        for x in plain(run):
            if run.step % 8:
                yield x

    job.batches = skipping


def gradients_that_linger_through_accumulation(job):
    job.accumulate, job.optimizer.zero_grad = 3, lambda: job.model.zero_grad(set_to_none=False)


def a_batch_changed_in_place(job):
    job.output = lambda x: job.model(x.mul_(2))


def keys_that_are_sets(job):
    seen = job.state["seen"] = {}
    job.after_update = lambda run: seen.update(
        {(frozenset([16, 8, 0, run.step * 8]), 1): torch.ones(1)}
    )


def sets_and_dicts_that_grow(job):
    seen = job.state["seen"] = {"words": set(), "by_step": {}}
    job.after_update = lambda run: (
        seen["words"].add(f"w{run.step}"),
        seen["by_step"].update({-run.step: torch.rand(2)}),
    )


@pytest.mark.parametrize(
    "change",
    [
        *(plain_sgd_outside_state, an_optimizer_within_each_step, everything_in_wrappers),
        *(an_optimizer_in_a_wrapper, a_rate_computed_from_the_step, a_scheduler_that_never_steps),
        *(a_first_batch_that_is_skipped, gradients_that_linger_through_accumulation),
        *(a_batch_changed_in_place, sets_and_dicts_that_grow, keys_that_are_sets),
    ],
)
def test_no_false_alarm(tmp_path, change):
    def job():
        change(made := Job())
        return made

    job().train(tmp_path / "a")
    crashed(tmp_path / "b", job())
    job().train(tmp_path / "b")
    assert [same for _, same in checks(tmp_path / "b")] == [True]
    assert outcome(tmp_path / "b")["tensors"] == outcome(tmp_path / "a")["tensors"]


@pytest.mark.lapse
def test_a_loop_over_a_list_of_the_batches_is_an_error_at_every_try(tmp_path):
    job = Job()
    job.batches = lambda run, plain=job.batches: [x * 1 for x in plain(run)]
    with pytest.raises(surefoot.SurefootError, match="after the run had finished"):
        job.train(tmp_path)
    with pytest.raises(surefoot.SurefootError, match="an update after the last step"):
        Job().train(tmp_path)


def test_an_optimizer_that_only_a_module_holds_is_not_registered(tmp_path):
    job = Job()
    job.model.optimizer = job.state.pop("optimizer")
    with pytest.raises(surefoot.SurefootError, match="AdamW, steps but is not in state="):
        job.train(tmp_path)


# Conditions


@pytest.mark.parametrize(("dynamic", "level"), [(None, 2), (False, 1), (True, 1)])
def test_default_compile_with_varying_shapes_is_not_level_1(tmp_path, caplog, dynamic, level):
    def job():
        torch.compiler.reset()
        job = Job()
        compiled = torch.compile(lambda x: x * 2, backend="eager", dynamic=dynamic)
        job.output = lambda x: job.model(compiled(x[: int(torch.randint(2, 5, ()))]))
        return job

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        crashed(tmp_path, job())
        assert ("dynamic=True or dynamic=False" in caplog.text) == (level == 2)
        job().train(tmp_path)
    assert events(tmp_path, "resume")[0]["level"] == level


@pytest.mark.parametrize(
    ("switch", "named"),
    [
        (lambda: torch.set_float32_matmul_precision("high"), "tf32.cuda matmul"),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), "tf32.cuda matmul"),
        (lambda: setattr(torch.backends.cudnn, "allow_tf32", False), "tf32.cudnn conv"),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), "tf32.cuda matmul"),
        (lambda: setattr(torch.backends.cudnn, "benchmark", True), "cudnn.benchmark"),
        (lambda: torch.backends.cuda.enable_flash_sdp(False), "attention kernels"),
    ],
)
def test_kernel_switches_are_among_the_conditions(tmp_path, switch, named):
    crashed(tmp_path)
    assert Child(lambda: (switch(), Job().train(tmp_path))).wait() == 0
    (resume,) = events(tmp_path, "resume")
    assert resume["level"] == 2 and f"{named} was" in json.dumps(resume["reasons"])
