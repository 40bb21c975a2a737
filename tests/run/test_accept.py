"""After a failed check: the ways on, and what the run shows of it."""

import os
import subprocess
import sys

import pytest
from support.command import surefoot as command
from support.lapses import STEPS, Job
from support.training import Crash, events, kept

import surefoot

pytestmark = pytest.mark.lapse

SCRIPT = """
import sys, torch, surefoot, target
model = torch.nn.Linear(1, 1)
with surefoot.Run("run", {"model": model}, save_every=2, background_save=False) as run:
    for step in run.steps(6):
        assert step < int(sys.argv[1])
        model.weight.data += target.PUSH
"""


def changed(steps=STEPS):
    job = Job()
    job.output = lambda x: job.model(x) + 1
    job.batches = lambda run: run.batches(job.data, 4, steps=steps)
    return job


@pytest.fixture
def failed(tmp_path):
    def crash(run):
        if run.step == 10:
            raise Crash

    folder = tmp_path / "sweep" / "run"
    with pytest.raises(Crash):
        Job().train(folder, crash)
    with pytest.raises(surefoot.SurefootError, match=f"`surefoot accept {folder}`"):
        changed().train(folder)
    return folder


def shown(folder):
    page = folder.parent.parent / "report.html"
    command("report", folder, "--out", page).ok()
    return [command("status", folder).out, command("status", folder.parent).out, page.read_text()]


def test_accepting_goes_on_and_keeps_the_checkpoint_from_before(failed):
    assert all("failed its check at step 9" in each for each in shown(failed))
    assert "from step 8" in command("accept", failed).out
    changed().train(failed, keep=1)
    assert kept(failed) == [8, STEPS]
    assert [each["step"] for each in events(failed, "accept")] == [8]
    assert all("(accepted a change at step 8)" in each for each in shown(failed))


def test_accepting_covers_one_step_only(failed):
    def crash(run):
        if run.step == 14:
            raise Crash

    command("accept", failed)
    with pytest.raises(Crash):
        changed().train(failed, crash)
    with pytest.raises(surefoot.SurefootError, match="replay of step 13"):
        Job().train(failed)


def test_a_run_that_was_put_right_is_plainly_finished(failed):
    Job().train(failed)
    assert surefoot.status(failed)["caveat"] is None


def test_a_start_that_cannot_repeat_the_check_has_not_passed_it(failed):
    with pytest.raises(surefoot.SurefootError, match="replay of step 9"):
        changed(2 * STEPS).train(failed)
    (failed / "checks.json").unlink()
    with pytest.raises(surefoot.SurefootError, match="replay of step 9"):
        changed().train(failed)
    assert kept(failed)[-1] == 8


def test_changed_samples_can_be_accepted(tmp_path):
    Job().train(tmp_path)
    job = changed(2 * STEPS)
    job.data[3] = job.data[4]
    with pytest.raises(surefoot.SurefootError, match="surefoot accept"):
        job.train(tmp_path)
    command("accept", tmp_path)
    job.train(tmp_path)
    job.train(tmp_path)
    assert surefoot.status(tmp_path)["step"] == 2 * STEPS


def test_a_live_run_is_left_alone(tmp_path):
    answers = []
    Job().train(tmp_path, lambda run: run.step == 5 and answers.append(command("accept", tmp_path)))
    assert answers[0].status != 0 and surefoot.status(tmp_path)["accepted"] == []


def test_a_script_that_is_mended_after_an_early_error_just_trains(tmp_path):
    job = Job()
    del job.state["optimizer"]
    with pytest.raises(surefoot.SurefootError, match="Add it to state="):
        job.train(tmp_path)
    Job().train(tmp_path)
    assert surefoot.status(tmp_path)["finished"]


def test_edited_files_are_named(tmp_path):
    def train(push, until):
        (tmp_path / "target.py").write_text(f"PUSH = {push}")
        options = {"capture_output": True, "text": True, "cwd": tmp_path}
        options["env"] = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([sys.executable, "train.py", str(until)], **options).stderr

    (tmp_path / "train.py").write_text(SCRIPT)
    train(1, 3)
    assert "Edited since the save: target.py." in train(2, 9)
    command("accept", tmp_path / "run")
    train(2, 9)
    assert "Edited since: target.py." in train(3, 9)
    status = command("status", tmp_path / "run").out
    assert "edited after step 2: target.py" in status
    assert "edited since its last start: target.py" in status
