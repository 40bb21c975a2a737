"""`Run` with models and optimizers that look like replicas, and differ between processes."""

import warnings

import pytest
import torch
import torch.distributed as dist
from support.distributed import run_cases
from support.training import Crash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import surefoot
from surefoot.folder.folder import RunFolder


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def fsdp1():
    return FullyShardedDataParallel(layers(), device_id=torch.device("cpu"))


def fsdp1_with_the_original_parameters():
    return FullyShardedDataParallel(layers(), device_id=torch.device("cpu"), use_orig_params=True)


def local_statistics():
    return DistributedDataParallel(layers(), broadcast_buffers=False)


def stages():
    """Each process has other keys and shapes."""
    hidden = 3 + dist.get_rank()
    model = nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 4))
    return model.append(nn.Linear(4, 4)) if dist.get_rank() else model


def sharded_stages():
    """Each stage is sharded over a mesh of its own, under the same keys as the other."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))
    return fully_shard(layers(), mesh=mesh["shard"])


def replicas():
    return DistributedDataParallel(nn.Linear(4, 4))


def zero_redundancy():
    return DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))


BUILDS = [
    *(fsdp1, fsdp1_with_the_original_parameters, local_statistics),
    *(stages, sharded_stages, zero_redundancy),
]


def train(folder, build, crash_at=None):
    """This process's own weights, buffers and moments at the end."""
    torch.manual_seed(0)
    model = build()
    if build is zero_redundancy:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state, seed=0, save_every=2, progress=False) as run:
        for step in run.steps(5):
            if step == crash_at:
                raise Crash
            (model(torch.randn(4, 4)) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
    moments = [each["exp_avg"] for each in getattr(optimizer, "optim", optimizer).state.values()]
    tensors = [*model.parameters(), *model.buffers(), *moments]
    return [(each.to_local() if hasattr(each, "to_local") else each).tolist() for each in tensors]


def straight_and_resumed(folder, build):
    warnings.simplefilter("error", RuntimeWarning)
    with pytest.raises(Crash):
        train(folder / "crashed", build, 3)
    return train(folder / "straight", build), train(folder / "crashed", build)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    cases = {
        build.__name__: lambda build=build: straight_and_resumed(root / build.__name__, build)
        for build in (*BUILDS, replicas)
    }
    return root, run_cases(2, root / "logs", cases)


@pytest.mark.parametrize("build", BUILDS)
def test_each_process_gets_its_own_tensors_back(runs, build):
    first, second = runs[1][build.__name__]
    assert isinstance(first, list), first
    assert first[0] == first[1] and second[0] == second[1]
    assert first[0] != second[0]


def test_only_what_differs_is_stored_twice(runs):
    def own(build):
        names = RunFolder(runs[0] / build.__name__ / "crashed").resolve("last").tensors
        return sorted(name for name in names if "::" in name)

    assert own(replicas) == []
    assert own(local_statistics) == ["rank1::model/1.running_mean", "rank1::model/1.running_var"]


def test_another_number_of_processes_is_refused_unless_only_buffers_differ(runs):
    with pytest.raises(surefoot.SurefootError, match=r"optimizer/.* differs between the 2 proc"):
        train(runs[0] / "fsdp1" / "crashed", layers)
    first = runs[1]["local_statistics"][0][0]
    assert train(runs[0] / "local_statistics" / "crashed", layers) == first
