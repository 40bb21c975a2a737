"""Finding the other processes, however they were started."""

import os
import sys

import psutil
import pytest
import torch.distributed as dist
from support.distributed import Job, on_ranks, run_cases
from support.distributed_scenarios import assert_same_state, train, trainer

import surefoot
from surefoot.group import join, launched_size


def test_a_users_own_group_is_used_and_may_be_made_again(tmp_path):
    def work(rank):
        for steps in (2, 4):
            store = f"file://{tmp_path}/store-{steps}"
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            train(tmp_path / "run", steps=steps)
            assert join() is join()
            dist.barrier()
            dist.destroy_process_group()

    job = Job(2, tmp_path, work, env={"MASTER_PORT": "unused"})
    job.results()
    assert not job.output(1).strip()
    train(tmp_path / "alone", steps=4)
    assert_same_state(tmp_path / "run", tmp_path / "alone")


def test_a_group_made_before_surefoot_is_loaded_is_warned_of_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[join.__module__], "_guarded", False)

    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        join()

    env = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_MAX_RESTARTS": 3}
    job = Job(2, tmp_path, work, env=env)
    job.results()
    assert job.output().count("`from surefoot import Run` before") == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_job_on_loopback_listens_nowhere_else(tmp_path, host):
    def work(rank):
        del os.environ["GLOO_SOCKET_IFNAME"]
        before = set(psutil.Process().net_connections())
        join().side_channel()
        opened = set(psutil.Process().net_connections()) - before
        join().any(False)
        return list({each.laddr.ip for each in opened if each.status == psutil.CONN_LISTEN})

    assert on_ranks(2, tmp_path, work, env={"MASTER_ADDR": host}) == [["127.0.0.1"]] * 2


def test_agreements(tmp_path):
    def work(rank):
        group = join()
        return group.exchange("x" * 1000 * rank), group.sum([rank, 1]), group.any(rank == 2)

    assert on_ranks(3, tmp_path, work) == [[["", "x" * 1000, "x" * 2000], [3, 3], True]] * 3


def test_single_refuses_several_processes(tmp_path):
    cases = {"single": lambda: trainer(tmp_path / "run", strategy="single")}
    for result in run_cases(2, tmp_path, cases)["single"]:
        assert 'strategy="ddp"' in result["message"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "4"}, "4 tasks, but not through a launcher"),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, "2 tasks"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2", "SUREFOOT_TIMEOUT": "soon"}, "number of seconds"),
    ],
)
def test_a_start_that_cannot_work_is_refused_before_the_folder_is_made(
    tmp_path, monkeypatch, env, message
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(surefoot.SurefootError, match=message):
        train(tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "env",
    [
        {"ENVIRONMENT": "BATCH"},
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"WORLD_SIZE": "1"},
    ],
)
def test_one_process_in_a_larger_slurm_job_is_fine(monkeypatch, env):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", **env}.items():
        monkeypatch.setenv(name, value)
    assert launched_size() == 1
