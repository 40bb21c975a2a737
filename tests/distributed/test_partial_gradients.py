"""A save in the middle of an accumulation, with a gradient that is still to be summed."""

import pytest
import torch
from support.distributed import on_ranks
from support.training import Crash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import surefoot
from surefoot.group import join


def train(folder, crash_at=None):
    mesh = init_device_mesh("cpu", (2,))
    weight = nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Replicate()]))
    # With no optimizer, no save waits for an update.
    with surefoot.Run(folder, {"weight": weight}, seed=0, save_every=2, progress=False) as run:
        for step in run.steps(4):
            if step == crash_at:
                raise Crash
            tokens = DTensor.from_local(torch.randn(2, 3), mesh, [Shard(0)])
            (tokens * weight).to_local().sum().backward()
    assert weight.grad.placements[0].is_partial()
    return weight.grad.to_local().tolist()


def test_each_process_gets_its_own_term_back(tmp_path):
    def work(rank):
        join()
        with pytest.raises(Crash):
            train(tmp_path / "crashed", 3)
        return train(tmp_path / "crashed"), train(tmp_path / "straight")

    first, second = on_ranks(2, tmp_path / "logs", work)
    assert first[0] == first[1] != second[0] == second[1]
