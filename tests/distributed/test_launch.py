"""`--nproc`. Its rules are tried on shell scripts as workers, and once on the real command."""

import signal
import sys

import psutil
import pytest
import torch.distributed.elastic.agent.server.local_elastic_agent  # noqa: F401
from support import command
from support.distributed import on_ranks
from support.processes import wait_until

import surefoot
from surefoot.cli import main
from surefoot.cli.worker import GAVE_UP

TINY = ["width=16", "heads=2", "layers=2", "context=16", "valid_tokens=64", "save_every=5"]


def start(out, *words):
    return command.start("train", "lm", "--out", out, "--nproc", 2, *TINY, *words)


def workers_of(launcher):
    """By rank, once both are there."""

    def find():
        children = psutil.Process(launcher.pid).children()
        return {child.environ().get("RANK"): child for child in children}

    wait_until(lambda: {"0", "1"} <= find().keys())
    return [find()[rank] for rank in "01"]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Starts the launcher with a script in Python's place. Each start adds a line to `starts`."""

    def launch(body, *words):
        script = tmp_path / "python"
        note = f'[ "$RANK" = 0 ] && echo $TORCHELASTIC_RESTART_COUNT >> {tmp_path}/starts'
        script.write_text(f"#!/bin/sh\ncd {tmp_path}\n{note}\n{body}\n")
        script.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(script))
        return start(tmp_path / "run", *words)

    return launch


def starts(tmp_path):
    return (tmp_path / "starts").read_text().split()


@pytest.mark.parametrize(("status", "shown"), [(0, 0), (2, 2), (75, 75), (138, 138), (GAVE_UP, 1)])
def test_a_deliberate_ending_is_passed_on_and_not_restarted(scripted, tmp_path, status, shown):
    """Nor is the first process, which is slower, cut short."""
    ended = scripted(f'[ "$RANK" = 0 ] && sleep 0.3 && echo done\nexit {status}').end()
    assert (ended.status, ended.out, ended.err) == (shown, "done\n", "")
    assert starts(tmp_path) == ["0"]


@pytest.mark.parametrize(("words", "counts"), [([], "0123"), (["--fresh"], "0000")])
def test_crashes_are_restarted_until_they_get_nowhere(scripted, tmp_path, words, counts):
    """A start with --fresh that dies before it has set the old run aside is still the first."""
    ended = scripted('[ "$RANK" = 0 ] && kill -9 $$\nexec sleep 60', *words).end()
    assert ended.status == 1
    assert ended.err.count("rank 0 was ended by signal 9") == 4
    assert "Giving up" in ended.err.splitlines()[-1]
    assert starts(tmp_path) == list(counts)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_every_worker(scripted, tmp_path, number):
    trap = f"trap 'touch got-$RANK; exit {128 + number}' {int(number)}; touch ready-$RANK"
    launcher = scripted(f"{trap}\nwhile :; do sleep 0.05; done")
    wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    launcher.send(number)
    assert launcher.end().status == 128 + number
    assert len(list(tmp_path.glob("got-*"))) == 2


def test_a_signal_before_the_run_begins_is_not_a_crash(scripted, tmp_path):
    launcher = scripted("touch ready-$RANK; exec sleep 60")
    wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    launcher.send(signal.SIGTERM)
    assert launcher.end().status == 128 + signal.SIGTERM
    assert starts(tmp_path) == ["0"]


def test_no_worker_outlives_a_killed_launcher(tmp_path):
    launcher = start(tmp_path / "run", "steps=100000")
    workers = workers_of(launcher)
    launcher.kill()

    def gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, workers)), 30)


def test_a_killed_rank_and_then_sigusr1_leave_the_bits_alone(tmp_path):
    out, steps = tmp_path / "run", "steps=100000"

    def saved():
        return surefoot.status(out)["step"] if (out / "run.json").exists() else 0

    launcher = start(out, steps)
    try:
        wait_until(lambda: saved() >= 5)
        workers_of(launcher)[1].kill()
        wait_until(lambda: '"resume"' in (out / "events.jsonl").read_text())
        killed_at = saved()
        wait_until(lambda: saved() > killed_at)
        launcher.send(signal.SIGUSR1)
        ended = launcher.end()
    finally:
        launcher.kill()
    assert ended.status == 128 + signal.SIGUSR1
    assert "rank 1 was ended by signal 9" in ended.err
    assert "Traceback" not in ended.err

    def straight(rank):
        with pytest.raises(surefoot.Stopped):
            main(["train", "lm", "--out", str(tmp_path / "straight"), *TINY, steps])

    on_ranks(2, tmp_path, straight, env={"SUREFOOT_DRILL": f'{{"stop_at": {saved()}}}'})
    fingerprints = (surefoot.status(each)["fingerprint"] for each in (out, tmp_path / "straight"))
    assert len(set(fingerprints)) == 1
