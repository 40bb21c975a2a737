"""A save that goes wrong on one process of two."""

import time

import pytest
import torch
import torch.distributed as dist
from support import survivor
from support.disks import Failing
from support.folders import litter
from support.processes import Child, die, wait_until

import surefoot
from surefoot.errors import StorageError
from surefoot.folder.folder import RunFolder
from surefoot.storage import disk

SECOND_FILE = "checkpoints/.surefoot-tmp-step-00000004-*/state-00001.safetensors"


def train(path, rank):
    weight, generator = torch.zeros(3), torch.Generator().manual_seed(rank)
    state = {"model": weight, "generator": generator}  # each process saves its own generator
    with surefoot.Run(path, state=state, seed=0, save_every=2, progress=False) as run:
        for _ in run.steps(6):
            noise = torch.randn(3, generator=generator)
            dist.all_reduce(noise)
            weight += noise


def together(job, path, meeting):
    def process(rank):
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
        job(path, rank)

    children = [Child(process, rank) for rank in range(2)]
    try:
        return [child.wait(120) for child in children]
    finally:
        for child in children:
            child.kill()


def second_write_fails(path, rank):
    with (
        Failing(path, ("write", SECOND_FILE, 0), "ENOSPC"),
        pytest.raises(StorageError, match=r"Could not save step 4 .* is full"),
    ):
        train(path, rank)


def second_is_slow_and_killed(path, rank):
    def create(name):
        if "step-00000004" in name and rank == 1:
            wait_until(lambda: list(path.glob("checkpoints/.*/state-00000.safetensors")))
            time.sleep(0.3)
            die()
        return real(name)

    real, disk.create = disk.create, create
    train(path, rank)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("straight")
    assert together(train, path / "run", path / "meeting") == [0, 0]
    return survivor.outcome(path / "run")


@pytest.mark.parametrize(
    ("job", "statuses"), [(second_write_fails, [0, 0]), (second_is_slow_and_killed, [1, -9])]
)
def test_nothing_is_committed_and_nobody_waits(tmp_path, job, statuses, expected):
    path = tmp_path / "run"
    assert together(job, path, tmp_path / "first") == statuses
    assert RunFolder(path).steps() == [0, 2]
    assert len(list(path.rglob("manifest.json"))) == 2
    assert together(train, path, tmp_path / "second") == [0, 0]
    assert survivor.outcome(path) == expected
    assert litter(path) == []
