"""Trackers as they really run: processes that are killed, fail and hang."""

import logging
import math
import os
import signal
import socket
import subprocess
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from support import trackers as read
from support.processes import Child, die, wait_until

from surefoot.folder.folder import RunFolder
from surefoot.trackers import Trackers, parse_trackers

ODD_KEY = "acc@1 (../%)"


def begin(path, specs, step=0):
    folder = RunFolder(path)
    folder.claim()
    folder.write_info({"id": "abc123"})
    settings = {"seed": 7, "config": {"note?": "x" * 7000}}
    trackers = Trackers(parse_trackers(specs), folder, "abc123", settings)
    go_back(folder, trackers, step)
    return folder, trackers


def go_back(folder, trackers, step):
    folder.metrics.rewind(step)
    trackers.rewind()


def train(folder, first, last, loss=None):
    for step in range(first, last + 1):
        folder.metrics.append(step, {"loss": step / 4 if loss is None else loss})
        if step % 100 == 0:
            folder.metrics.append(step, {ODD_KEY: step / 8})


def followers(parent=None):
    return [one for one in psutil.Process(parent).children() if "follower" in command(one)]


def command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def patiently(condition):
    """For a condition that is costly to check."""
    wait_until(lambda: condition() or time.sleep(0.5))


@pytest.mark.slow
def test_every_tracker_ends_with_each_step_once_after_a_kill_and_a_rollback(tmp_path):
    path = tmp_path / "run"
    specs = ["csv", "tensorboard", "wandb", {"name": "mlflow", "experiment": "tried"}]
    specs = [{"name": spec} if isinstance(spec, str) else spec for spec in specs]
    specs = [{**spec, "wait": 240} for spec in specs]
    # Make MLflow's tables now, so that polling them does not race with their making.
    client, _ = read.mlflow_runs()

    def mlflow_has(step):
        _, runs = read.mlflow_runs()
        return runs and runs[0].data.metrics.get("loss") == step / 4

    def wandb_bytes():
        return [file.stat().st_size for file in sorted(path.glob("wandb/offline-*/*.wandb"))]

    def first_start():
        folder, _ = begin(path, specs)
        train(folder, 1, 400)
        wait_until((tmp_path / "go").exists)
        train(folder, 401, 450)
        die()

    child = Child(first_start)
    patiently(lambda: mlflow_has(400) and sum(wandb_bytes()) > 32768)
    helpers = psutil.Process(child.pid).children(recursive=True)
    assert len(followers(child.pid)) == 4
    (tmp_path / "go").touch()
    assert child.wait() == -signal.SIGKILL
    wait_until(lambda: not any(map(command, helpers)), 30)

    # The checkpoint is past what the trackers got; then a rollback goes below what they have.
    folder, trackers = begin(path, specs, step=440)
    train(folder, 441, 460)
    train(folder, 461, 465, loss=math.nan)
    for step in range(466, 470):
        folder.metrics.append(step, {})  # as the Trainer's skipped steps, which have no loss
    patiently(lambda: mlflow_has(460) and len(wandb_bytes()) == 2 and wandb_bytes()[1] > 0)
    go_back(folder, trackers, 300)
    train(folder, 301, 500)
    trackers.close("finished")
    folder.release()

    truth = read.in_log(path)
    assert len(truth) == 505
    assert read.in_csv(path) == read.in_tensorboard(path) == truth

    records = list(read.wandb_records(path))
    assert read.in_wandb(records) == truth
    starts = [record["run"] for record in records if record["type"] == "run"]
    assert [start["run_id"] for start in starts] == ["abc123"] * 2
    assert starts[1]["config"]["update"]["seed"] == 7

    (run,) = read.mlflow_runs()[1]
    (renamed,) = set(run.data.metrics) - {"loss"}
    assert read.in_mlflow(path) == [(renamed if k == ODD_KEY else k, *rest) for k, *rest in truth]
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert client.get_experiment(run.info.experiment_id).name == "tried"
    assert run.data.params["seed"] == "7"
    assert not followers()


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "surefoot")
    logging.getLogger("surefoot").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("surefoot").removeHandler(caplog.handler)


def test_a_failed_tracker_is_reported_and_catches_up_when_it_works(tmp_path, warnings):
    (tmp_path / "out").write_text("a file in the way")
    folder, trackers = begin(tmp_path / "run", {"name": "csv", "path": "out/metrics.csv"})
    train(folder, 1, 5)
    wait_until(lambda: "csv tracker failed (FileExistsError" in warnings.text)
    (tmp_path / "out").unlink()
    train(folder, 6, 9)
    trackers.close()
    folder.release()
    assert read.in_csv(tmp_path / "out") == read.in_log(tmp_path / "run")
    assert "behind" not in warnings.text


def test_a_hung_tracker_holds_up_nothing_and_the_next_start_fills_it_in(tmp_path, warnings):
    folder, trackers = begin(tmp_path / "run", {"name": "csv", "wait": 0.1})
    wait_until(followers)
    (follower,) = followers()
    follower.suspend()
    train(folder, 1, 9)
    # More messages than a pipe holds.
    for _ in range(20_000):
        trackers.rewind()
    trackers.close()
    folder.release()
    assert "csv tracker is behind" in warnings.text
    wait_until(lambda: not command(follower), 30)

    folder, trackers = begin(tmp_path / "run", "csv", step=9)
    trackers.close()
    folder.release()
    assert read.in_csv(tmp_path / "run") == read.in_log(tmp_path / "run") != []


def test_a_server_that_never_answers_costs_only_the_wait(tmp_path, warnings):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        folder, trackers = begin(tmp_path / "run", {"name": "mlflow", "uri": uri, "wait": 0.1})
        server.settimeout(240)
        with server.accept()[0]:
            trackers.close()
    folder.release()
    assert "mlflow tracker is behind" in warnings.text
    wait_until(lambda: not followers(), 30)


def test_a_signal_to_the_whole_job_leaves_the_tracker_running(tmp_path, warnings):
    folder, trackers = begin(tmp_path / "run", "csv")
    wait_until((tmp_path / "run" / "metrics.csv").exists)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        os.kill(followers()[0].pid, number)
    train(folder, 1, 3)
    trackers.close("stopped")
    folder.release()
    assert read.in_csv(tmp_path / "run") == read.in_log(tmp_path / "run")
    assert not warnings.text


@pytest.mark.parametrize(("ending", "behind"), [("finished", False), ("stopped", True)])
def test_only_a_finished_run_outwaits_a_long_backlog(
    ending, behind, tmp_path, warnings, monkeypatch
):
    # On this clock, each chunk that the follower reports takes 600 of the 1,000 seconds allowed.
    now = [0.0]

    class Slow(logging.Handler):
        def emit(self, record):
            if "progress" in record.getMessage():
                now[0] += 600
                time.sleep(0.05)

    module = "surefoot.trackers.trackers"
    monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(f"{module}._QUIET_WAIT_SECONDS", 0.005)
    warnings.set_level(logging.DEBUG, "surefoot")
    monkeypatch.setattr(logging.getLogger("surefoot"), "handlers", [Slow(), warnings.handler])
    folder, trackers = begin(tmp_path / "run", {"name": "csv", "wait": 1000})
    train(folder, 1, 15_000)
    began = now[0]
    trackers.rewind()
    trackers.close(ending)
    folder.release()
    assert now[0] > began + 1000
    assert ("is behind" in warnings.text) == behind


def test_a_data_worker_forked_while_a_tracker_starts_holds_up_nothing(tmp_path, monkeypatch):
    fork_exec, starting = subprocess._fork_exec, threading.Event()

    def slowly(*args):
        starting.set()
        time.sleep(0.3)
        return fork_exec(*args)

    monkeypatch.setattr(subprocess, "_fork_exec", slowly)
    folder, trackers = begin(tmp_path / "run", {"name": "csv", "wait": 240})
    assert starting.wait(30)
    worker = Child(time.sleep, 30)
    trackers.close()
    folder.release()
    assert worker.kill() == -signal.SIGKILL, "closing waited for the worker to end"
