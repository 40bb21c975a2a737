"""A job owns its folder and its code across restarts, and each command acts on it once."""

import contextlib
import random
import re
import signal
import site
import sys
import time

import psutil
import pytest
from support import command, supervised
from support.processes import Child, wait_until
from support.s3 import BUCKET, S3
from support.supervised import events, notes, outcome, training

import surefoot
from surefoot.folder import messages
from surefoot.folder.folder import RunFolder

# The restart waits before its run, as a script that loads its data does.
SLOW_RESTART = """
    import surefoot.run.control
    surefoot.run.control.URL_SECONDS = 0.2
    if START:
        note(loading=True)
        while not os.path.exists(f"{HERE}/loaded"):
            time.sleep(0.02)
    def at_step(step):
        time.sleep(0.02)
        if step == 3 and not START:
            die()
    train(steps=10**6)
"""


def test_between_starts_the_folder_is_locked_and_commands_wait_for_the_job(tmp_path):
    run, job = tmp_path / "run", supervised.start(tmp_path, training(SLOW_RESTART))
    try:
        wait_until(lambda: notes(tmp_path, "loading"))
        assert surefoot.status(run)["live"]
        with pytest.raises(surefoot.SurefootError, match=f"another job .process {job.pid} "):
            RunFolder(run).claim()
        asked = [command.start("set", run, "lr_scale=0.5"), command.start("save", run)]
        wait_until(lambda: len(messages.waiting(RunFolder(run))) == 2)
        (tmp_path / "loaded").touch()
        assert [each.end().status for each in asked] == [0, 0]
        command.surefoot("stop", run).ok()
        assert job.end().status == 75
    finally:
        job.kill()
    assert not list(run.glob(".surefoot*"))


def test_a_url_stays_locked_with_the_credentials_that_the_script_sets(tmp_path):
    with contextlib.closing(S3()) as s3:
        url, env = f"s3://{BUCKET}/held", s3.environment()
        body = f"os.environ.update({env!r})\n{training(SLOW_RESTART)}"
        job = supervised.start(tmp_path, body, env={"FOLDER": url})

        def locks():
            with pytest.MonkeyPatch.context() as patch:
                for name, value in env.items():
                    patch.setenv(name, value)
                return [name for name in RunFolder(url).store.names() if "lease" in name]

        def until_held():  # in a fork, as s3fs does not survive one
            wait_until(lambda: len(locks()) == 2)

        try:
            wait_until(lambda: notes(tmp_path, "loading"))
            assert Child(until_held).wait() == 0
            refused = supervised.run(
                tmp_path, body.replace("if START:", "if 0:"), env={"FOLDER": url}
            )
            assert "in use by another job" in refused.err
            (tmp_path / "loaded").touch()
            command.surefoot("stop", url, env=env).ok()
            assert job.end().status == 75
            assert Child(lambda: sys.exit(len(locks()))).wait() == 0
        finally:
            job.kill()


def test_the_folder_is_free_as_soon_as_its_run_has_finished(tmp_path):
    body = "train(steps=2); note(left=[n for n in os.listdir(f'{HERE}/run') if n[0] == '.'])"
    supervised.run(tmp_path, training(body)).ok()
    assert notes(tmp_path, "left") == [[]]


@pytest.mark.parametrize("words", [["set", "lr_scale=0.5"], ["save"], ["stop"]])
def test_a_command_acts_once_if_the_job_is_killed_before_it_answers(tmp_path, words):
    body = """
        from surefoot.folder import messages
        if not START:
            messages.answer = lambda *_: die()
        def at_step(step):
            note(step=step)
            time.sleep(0.02)
        train(steps=10**6, keep=1)
    """
    run, job = tmp_path / "run", supervised.start(tmp_path, training(body))
    try:
        wait_until(lambda: notes(tmp_path, "step"))
        said = command.surefoot(words[0], run, *words[1:])
        if words != ["stop"]:
            command.surefoot("stop", run).ok()
        assert job.end().status == 75
    finally:
        job.kill()
    if words == ["stop"]:
        assert set(notes(tmp_path, "start")) == {0} and "before it could stop" in said.err
        return
    step = int(re.search(r"step (\d+)", said.ok().out)[1])
    kept = RunFolder(run).resolve("last").record.kept
    amended = [each["step"] for each in surefoot.status(run)["amendments"]]
    assert kept + amended == [step] and set(notes(tmp_path, "start")) == {0, 1}


def test_a_stop_in_the_last_step_ends_the_whole_script(tmp_path):
    body = """
        from surefoot.run.control import Inbox
        Inbox._look = lambda self: setattr(self, "_found", {".surefoot-request-stop-0": "stop"})
        def at_step(step):
            time.sleep(0.2)
        train(steps=1)
        note(went_on=True)
    """
    assert supervised.run(tmp_path, training(body), "--nproc", 2).status == 75
    assert surefoot.status(tmp_path / "run")["finished"] and not notes(tmp_path)


@pytest.mark.parametrize("flags", [(), ("--cold",)])
def test_a_restart_runs_the_code_that_the_job_began_with(tmp_path, flags):
    (tmp_path / "beside.py").write_text("def value(): return 'é first'\n")
    body = """
        import beside, importlib, inspect
        note(seen=[beside.value(), inspect.getsource(beside.value)])
        if START == 0:
            open(beside.__file__, "w").write("def value(): return 'the second'")
            open(__file__, "w").write("raise SystemExit(3)")
            die()
        note(reloaded=importlib.reload(beside).value())
    """
    assert "beside.py has changed" in supervised.run(tmp_path, body, *flags).ok().err
    assert notes(tmp_path, "seen") == [["é first", "def value(): return 'é first'\n"]] * 2
    assert notes(tmp_path, "reloaded") == ["the second"]


@pytest.mark.parametrize("words", [["script.py"], ["-m", "script"]])
def test_a_file_that_is_imported_under_two_names_is_kept_for_both(tmp_path, monkeypatch, words):
    body = """
        RATE = "first"
        if __name__ == "__main__":
            import script  # as a helper of the script might
            note(seen=[RATE, script.RATE])
            if START == 0:
                text = open(__file__).read()
                open(__file__, "w").write(text.replace('"first"', '"the second"'))
                die()
    """
    supervised.script(tmp_path, body)
    monkeypatch.chdir(tmp_path)
    assert command.surefoot("run", *words).ok().err.count("script.py has changed") == 1
    assert notes(tmp_path, "seen") == [["first", "first"]] * 2


def test_a_module_that_the_script_writes_is_run_as_written(tmp_path):
    body = """
        time.sleep(0.05)  # a file's time lags by a tick of the clock
        trial = min(START, 1)  # as if the first were finished, and so skipped
        if START < 2:
            with open(f"{HERE}/trial_settings.py", "w") as file:
                file.write(f"RATE = {10**trial}")
        import trial_settings
        note(rate=trial_settings.RATE)
        if START < 2:
            die()
    """
    supervised.run(tmp_path, body).ok()
    assert notes(tmp_path, "rate") == [1, 10, 10]


@pytest.mark.parametrize(
    ("library", "before", "after", "preloaded"),
    [
        ("import random; random.random()", "random.seed(1)", "", False),
        ("import random; random.seed(1)", "", "", False),
        ("import numpy; numpy.random.rand()", "numpy.random.seed(1)", "random.seed(1)", False),
        ("import random; random.random()", "", "random.seed(1)", True),
    ],
)
def test_a_library_that_draws_as_it_is_imported_does_so_after_a_restart_too(
    tmp_path, monkeypatch, library, before, after, preloaded
):
    (libraries := tmp_path / "libraries").mkdir()
    (libraries / "quiet.py").touch()
    (libraries / "drawing.py").write_text(library)
    monkeypatch.setattr(sys, "path", [*sys.path, str(libraries)])
    monkeypatch.setattr(site, "getusersitepackages", lambda: str(libraries))
    body = f"""
        import random, numpy.random
        from surefoot.supervision import supervisor
        note(preloaded=["quiet" in sys.modules, "drawing" in sys.modules])
        {before}
        import quiet, drawing
        {after}
        note(drawn=[random.random(), {"numpy.random.rand()" if "numpy" in library else 0}])
        if START == 0:
            supervisor().reached("run", 1, durable=False)
            die()
    """
    supervised.run(tmp_path, body).ok()
    first, second = notes(tmp_path, "drawn")
    assert first == second and notes(tmp_path, "preloaded")[1] == [True, preloaded]


def test_events_at_a_url_survive_a_restart_from_memory(tmp_path):
    body = """
        data.tensors[0][0] = float("nan")
        def at_step(step):
            if step == 7 and not START:
                die()
        train(steps=8)
        from surefoot.folder.folder import RunFolder
        note(events=[each["event"] for each in RunFolder(os.environ["FOLDER"]).events.read()])
    """
    folder = f"local://{tmp_path}/run"
    supervised.run(tmp_path, training(body), env={"FOLDER": folder}).ok()
    (seen,) = notes(tmp_path, "events")
    skips = [line["step"] for line in RunFolder(folder).metrics.read() if "loss" not in line]
    assert skips[0] < 6 and seen.count("skip") == len(skips) and seen.count("start") == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hundred_commands_among_kills_each_act_once_or_say_that_they_did_not(tmp_path):
    run, draw = tmp_path / "run", random.Random(0)
    body = training("""
        def at_step(step):
            time.sleep(float(os.getenv("PAUSE", 0)))
        train(steps=int(os.environ["STEPS"]), save_every=7, keep=1)
    """)
    script = supervised.script(tmp_path, body)

    def start():
        job = command.start("run", "--nproc", 2, script, env={"STEPS": "1000000", "PAUSE": "0.02"})
        wait_until(lambda: (run / "metrics.jsonl").exists() and surefoot.status(run)["live"])
        return job

    job, saves, amendments, kills, failed = start(), set(), [], 0, 0
    try:
        for number in range(100):
            kind = draw.choices(["set", "save", "stop"], [5, 4, 1])[0]
            scale = round(0.5 + number / 200, 3)
            asked = command.start(kind, run, *[f"lr_scale={scale}"] * (kind == "set"))
            time.sleep(draw.uniform(0, 0.4))
            with contextlib.suppress(psutil.NoSuchProcess):
                if draw.random() < 0.6 and (ranks := supervised.ranks_of(job.pid)):
                    draw.choice(ranks).send_signal(signal.SIGKILL)
                    kills += 1
            said = asked.end()
            if said.status:
                assert kind == "stop" and "before it could stop" in said.err, said
                failed += 1
            elif kind == "set":
                step = int(re.search(r"from step (\d+)", said.out)[1])
                amendments = [each for each in amendments if each["step"] < step]
                amendments.append({"step": step, "lr_scale": scale})
            elif kind == "save":
                saves.add(int(re.search(r"step (\d+)", said.out)[1]))
            if kind == "stop":
                assert job.end().status == 75
                job = start()
        command.surefoot("stop", run).ok()
        job.end()
    finally:
        job.kill()
    steps = {"STEPS": str(RunFolder(run).steps()[-1] + 3)}
    command.surefoot("run", "--nproc", 2, script, env=steps).ok()
    assert surefoot.status(run)["amendments"] == amendments
    assert set(RunFolder(run).resolve("last").record.kept) == saves <= {*RunFolder(run).steps()}

    planned = {"FOLDER": str(tmp_path / "planned")}
    command.surefoot("run", "--nproc", 2, script, env=planned | {"STEPS": "0"}).ok()
    for each in amendments:
        words = (f"lr_scale={each['lr_scale']}", "--step", each["step"])
        command.surefoot("set", planned["FOLDER"], *words).ok()
    command.surefoot("run", "--nproc", 2, script, env=planned | steps).ok()
    assert outcome(run) == outcome(planned["FOLDER"])
    print(f"{kills} kills, {len(events(run, 'resume'))} resumes, {failed} commands said no")
