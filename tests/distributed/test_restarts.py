"""Ranks are killed, torchrun restarts them, and the bits are those of an unbroken run."""

import os
from functools import partial

import pytest
import torch.distributed as dist
from support.distributed import free_port, on_ranks
from support.distributed_kills import job_with_kills
from support.distributed_scenarios import assert_same_log, assert_same_state, train
from support.distributed_torchrun import Torchrun
from support.processes import die

import surefoot
from surefoot import _torch
from surefoot.folder.folder import RunFolder

STEPS = 12


def job(folder, strategy, **changes):
    return train(folder, "dropout", strategy, steps=STEPS, save_every=2, **changes)


killed_job = partial(job_with_kills, job, in_save=7, before_commit=10)


def assert_survived(tmp_path, strategy, size):
    on_ranks(size, tmp_path, lambda rank: job(tmp_path / "straight", strategy))
    assert_same_state(tmp_path / "run", tmp_path / "straight", within=0)
    assert_same_log(tmp_path / "run", tmp_path / "straight", within=0)
    assert surefoot.status(tmp_path / "run")["finished"]
    events = list(RunFolder(tmp_path / "run").events.read())
    assert [event["level"] for event in events if event["event"] == "resume"] == [1, 1, 1]


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_plain_torchrun_restarts_to_the_same_bits(tmp_path, strategy, size):
    """Its default store outlives the workers, with their addresses in it."""
    port, work = free_port(), partial(killed_job, tmp_path / "run", strategy, size)
    options = [f"--nproc-per-node={size}", "--max-restarts=3", f"--master-port={port}"]
    Torchrun(tmp_path / "log", work, *options, hosts=port).ok()
    assert_survived(tmp_path, strategy, size)


def test_a_frameworks_own_init_process_group_finds_nothing_of_the_dead_processes(tmp_path):
    def work():
        dist.init_process_group("gloo")
        store = _torch.default_store()
        assert store.add(f"starts of {dist.get_rank()}", 1) == 1
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            die()

    port = free_port()
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={port}"]
    Torchrun(tmp_path / "log", work, *options, hosts=port).ok()


@pytest.mark.slow
def test_two_agents_as_two_nodes(tmp_path):
    port, work = free_port(), partial(killed_job, tmp_path / "run", "ddp", 3)
    options = ["--nnodes=2", "--max-restarts=6", "--rdzv-backend=c10d", "--rdzv-id=job"]
    options.append(f"--rdzv-endpoint=127.0.0.1:{port}")
    nodes = [
        Torchrun(
            tmp_path / f"log-{node}",
            work,
            *options,
            f"--nproc-per-node={2 - node}",
            f"--rdzv-conf=is_host={int(node == 0)}",
            hosts=port if node == 0 else None,
        )
        for node in (0, 1)
    ]
    try:
        for node in nodes:
            node.ok()
    finally:
        for node in nodes:
            node.kill()
    assert_survived(tmp_path, "ddp", 3)
