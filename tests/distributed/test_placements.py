"""`Run` with a user's own DTensors: any placement is saved, and loads as any other."""

import itertools

import pytest
import torch
from support.distributed import run_cases
from support.distributed_scenarios import assert_same_state
from support.training import Crash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import surefoot
from surefoot.folder.folder import RunFolder

SHAPES = [(8, 8, 4), (5, 7, 3), (1, 3, 2)]
SIMPLE = [Replicate(), Shard(0), Shard(1), Shard(2)]
PLACEMENTS = [
    *itertools.product(SIMPLE, SIMPLE),
    *((_StridedShard(each, split_factor=2), Shard(each)) for each in (0, 1)),
    (_StridedShard(1, split_factor=2), Replicate()),
]
CASES = [
    (shape, placements)
    for shape, placements in itertools.product(SHAPES, PLACEMENTS)
    if shape == SHAPES[0] or not isinstance(placements[0], _StridedShard)
]


def whole(shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


def save(folder, tensors):
    with surefoot.Run(folder, {"model": tensors}, seed=0, progress=False) as run:
        for _ in run.steps(1):
            pass


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def each_placement_into_others(folder):
    """The cases whose local tensors are not what torch itself deals out."""
    mesh = square()

    def dealt(shift, factor):
        tensors = {}
        for index, (shape, _) in enumerate(CASES):
            choices = [placements for each, placements in CASES if each == shape]
            placements = choices[(index + shift) % len(choices)]
            tensor = distribute_tensor(factor * whole(shape), mesh, placements, src_data_rank=None)
            tensors[str(index)] = tensor
        return tensors

    save(folder, dealt(0, 1))
    wrong = []
    for shift in (0, 1, 5, 11):
        loaded, wanted = dealt(shift, 0), dealt(shift, 1)
        save(folder, loaded)
        wrong += [k for k in wanted if not torch.equal(loaded[k].to_local(), wanted[k].to_local())]
    return wrong


def train(folder, layout, *, steps=6, crash_at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.LayerNorm(6))
    if layout == "both":
        mesh = square()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])  # the norm's mesh leaves out half of the processes
    elif layout == "tensor":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (4,)), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6, foreach=False)
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state, seed=0, save_every=2, progress=False) as run:
        for step in run.steps(steps):
            if step == crash_at:
                raise Crash
            x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
            (model(x) - x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def crashed_once(folder):
    with pytest.raises(Crash):
        train(folder, "both", crash_at=3)
    train(folder, "both")


def across_layouts(folder):
    train(folder, "both", steps=2)
    train(folder, "tensor", steps=4)
    train(folder, "both", steps=5)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("placements")

    def partial():
        tensor = DTensor.from_local(torch.ones(2), square(), [Partial(), Replicate()])
        save(root / "partial", {"sum": tensor})

    cases = {
        "each": lambda: each_placement_into_others(root / "each"),
        "straight": lambda: train(root / "straight", "both"),
        "crashed": lambda: crashed_once(root / "crashed"),
        "across": lambda: across_layouts(root / "across"),
        "partial": partial,
    }
    return root, run_cases(4, root / "logs", cases)


def test_every_placement_loads_as_every_other_and_whole(runs, tmp_path):
    root, results = runs
    assert results["each"] == [[]] * 4
    wanted = {str(index): whole(shape) for index, (shape, _) in enumerate(CASES)}
    torch.testing.assert_close(surefoot.load_weights(root / "each"), wanted, rtol=0, atol=0)
    save(tmp_path, wanted)
    assert surefoot.status(root / "each")["fingerprint"] == surefoot.status(tmp_path)["fingerprint"]


def test_columns_take_a_few_pieces_and_not_one_for_each_row(runs):
    records = RunFolder(runs[0] / "each").resolve("last").tensors.values()
    assert max(len(record.pieces) for record in records) == 4


def test_a_model_on_a_mesh_of_two_dimensions_resumes_to_the_same_bits(runs):
    root, results = runs
    assert results["straight"] == results["crashed"] == [None] * 4
    assert_same_state(root / "crashed", root / "straight", within=0)


def test_it_resumes_on_other_layouts_and_on_one_process(runs, tmp_path):
    root, results = runs
    assert results["across"] == [None] * 4
    train(root / "across", "plain")
    train(tmp_path, "plain")
    assert_same_state(root / "across", tmp_path)


def test_a_reduction_that_is_still_to_be_done_is_refused_by_name(runs):
    for result in runs[1]["partial"]:
        assert result["error"] == "SurefootError" and "'model/sum'" in result["message"]
