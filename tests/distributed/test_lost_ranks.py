"""A process hangs, freezes, dies or cannot write. The job ends in time, and says which."""

import os
import signal
import sys
import time

import pytest
import torch.distributed as dist
from support.distributed import Job
from support.distributed_scenarios import by_tokens, train
from support.processes import die, wait_until

import surefoot
from surefoot.checkpoint.writer import Saver
from surefoot.errors import StorageError
from surefoot.folder.staging import Staging
from surefoot.group import join
from surefoot.group.watch import SAVE_PATIENCE, Watch

TIMEOUT = 4


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(600)


def failing(tmp_path, victim, fault, strategy="ddp", env=None, **changes):
    """The outputs of the two other ranks, once both have ended with status 1."""

    def work(rank):
        def loss_fn(model, batch, info):
            if info.step == 3 and rank == victim:
                (tmp_path / "fault").touch()
                fault()
            return by_tokens(model, batch)

        train(tmp_path / "run", strategy=strategy, loss_fn=loss_fn, save_every=2, **changes)

    job, others = Job(3, tmp_path, work, env=env), [rank for rank in range(3) if rank != victim]
    try:
        wait_until(lambda: all(job.children[rank].poll() is not None for rank in others), 90)
        # The stated bound is the timeout and 8 seconds. The rest is for a loaded machine.
        assert time.time() - (tmp_path / "fault").stat().st_mtime < TIMEOUT + 20
        assert [job.children[rank].status for rank in others] == [1, 1], job.output()
        if fault is hang:
            assert job.children[victim].wait(30) == 1
            assert "in hang" in job.output(victim), "the hung rank shows where it is"
    finally:
        job.kill()
    return [job.output(rank) for rank in others]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_hung_rank_is_named(tmp_path, strategy):
    for output in failing(tmp_path, 1, hang, strategy, watchdog=TIMEOUT):
        assert "Rank 1 has kept the others waiting" in output


@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named(tmp_path, victim):
    """Rank 0 holds the store, through which the others would ask."""
    for output in failing(tmp_path, victim, freeze, env={"SUREFOOT_TIMEOUT": TIMEOUT}):
        assert f"stops. Rank {victim}" in output


def test_a_rank_that_freezes_during_a_save_ends_the_job_in_time(tmp_path, monkeypatch):
    """The saving thread learns of it first, while the training thread is still stuck."""
    check, end = Saver._check, Watch._end

    def slow_on_rank_0(self, step, snapshot):
        if step and os.environ["RANK"] == "0":
            hang()
        check(self, step, snapshot)

    def after_rank_0(self):
        time.sleep(1.5 * self._rank)
        end(self)

    monkeypatch.setattr(Saver, "_check", slow_on_rank_0)
    monkeypatch.setattr(Watch, "_end", after_rank_0)
    env = {"SUREFOOT_TIMEOUT": TIMEOUT}
    for output in failing(tmp_path, 2, lambda: (time.sleep(0.5), freeze()), env=env):
        assert "Rank 2" in output


@pytest.mark.parametrize(
    ("victim", "fault", "strategy"),
    [(0, die, "ddp"), (1, die, "ddp"), (2, die, "fsdp"), (0, sys.exit, "ddp")],
)
def test_a_dead_rank_is_named_without_waiting_for_the_timeout(tmp_path, victim, fault, strategy):
    for output in failing(tmp_path, victim, fault, strategy):
        assert f" Rank {victim}" in output.splitlines()[-1]


def test_waits_in_the_users_own_code_are_not_timed(tmp_path):
    def work(rank):
        join()
        time.sleep(3 * rank)
        dist.barrier()

    job = Job(2, tmp_path, work, env={"SUREFOOT_TIMEOUT": 1})
    assert job.wait() == [0, 0]
    assert not job.output().strip(), "a clean exit prints nothing"


def no_room():
    raise StorageError("The disk is full.")


def slow_then_killed():
    time.sleep(1)
    die()


@pytest.mark.parametrize("fault", [no_room, slow_then_killed])
def test_one_ranks_failed_write_commits_nothing(tmp_path, fault):
    def work(rank):
        write, calls = Staging.write, []

        def writing(*arguments):
            calls.append(None)
            if rank == 1 and len(calls) == 3:  # after steps 0 and 2
                fault()
            return write(*arguments)

        Staging.write = writing
        train(tmp_path / "run", strategy="fsdp", save_every=2)

    job = Job(2, tmp_path, work)
    assert job.wait(90)[0] == 1
    assert ("disk is full" if fault is no_room else "Rank 1 has died") in job.output(0)
    assert [each["step"] for each in surefoot.status(tmp_path / "run")["checkpoints"]] == [0, 2]
    assert train(tmp_path / "run", steps=3)["loss"] > 0


@pytest.mark.slow
def test_a_write_that_hangs_gets_longer_and_is_then_named(tmp_path):
    def work(rank):
        if rank == 1:
            Staging.write = lambda *_: hang()
        train(tmp_path / "run", strategy="fsdp")

    began = time.monotonic()
    job = Job(2, tmp_path, work, env={"SUREFOOT_TIMEOUT": 3})
    assert job.wait(90) == [1, 1]
    assert time.monotonic() - began > 3 * SAVE_PATIENCE
    assert "Rank 1 has kept the others waiting" in job.output(0)
