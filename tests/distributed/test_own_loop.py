"""`Run` on several processes, with a model that the user has wrapped."""

import contextlib
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.distributed import on_ranks, run_cases
from support.distributed_scenarios import Net, assert_same_state, samples
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import surefoot


class Crash(Exception):
    pass


def bare(model):
    return model


def ddp(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.body, model):
        fully_shard(unit, mesh=mesh)
    return model


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0])[:, 0], batch[1][:, 0])


def loop(folder, wrap, *, every=1, crash_at=None, **options):
    """`every` steps make one update."""
    torch.manual_seed(0)
    model = Net()
    wrapped = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state, seed=0, save_every=3, progress=False, **options) as run:
        for batch in run.batches(samples(), 7, steps=8):
            if run.step == crash_at:
                raise Crash
            updates = (run.step + 1) % every == 0
            with wrapped.no_sync() if wrap is ddp and not updates else contextlib.nullcontext():
                (loss_of(wrapped, batch) * run.weight).backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
        return run.evaluate(samples(5, 1), lambda b: {"loss": loss_of(wrapped, b)}, batch_size=4)


def crashed_once(folder, wrap, **options):
    with pytest.raises(Crash):
        loop(folder, wrap, crash_at=5, **options)
    return surefoot.status(folder)["step"], loop(folder, wrap, **options)


def warnings_of(folder, wrap):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop(folder, wrap)
    return [str(each.message) for each in caught]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("own"), {}
    for wrap in (ddp, sharded):
        folder = root / wrap.__name__
        cases[f"{folder.name}/straight"] = partial(loop, folder / "straight", wrap, every=2)
        cases[f"{folder.name}/held"] = partial(crashed_once, folder / "held", wrap, every=2)
        cases[f"{folder.name}/forced"] = partial(
            crashed_once, folder / "forced", wrap, every=2, keep_every=3
        )
    cases["stock"] = partial(warnings_of, root / "stock", DistributedDataParallel)
    cases["quiet"] = partial(warnings_of, root / "quiet", ddp)
    return root, run_cases(3, root, cases), loop(root / "alone", bare, every=2)


@pytest.mark.parametrize("wrap", ["ddp", "sharded"])
def test_weighted_shares_match_one_process(runs, wrap):
    root, results, alone = runs
    assert results[f"{wrap}/straight"] == [pytest.approx(alone, rel=1e-5)] * 3
    assert_same_state(root / wrap / "straight", root / "alone")


@pytest.mark.parametrize(("case", "saved"), [("held", 4), ("forced", 3)])
@pytest.mark.parametrize("wrap", ["ddp", "sharded"])
def test_accumulation_resumes_to_the_same_bits(runs, wrap, case, saved):
    """A save waits for the update, unless it may not: then each process's gradients go too."""
    root, results, _ = runs
    assert results[f"{wrap}/{case}"] == [[saved, results[f"{wrap}/straight"][0]]] * 3
    assert_same_state(root / wrap / case, root / wrap / "straight", within=0)


def test_a_wrapper_that_rebuilds_its_buckets_is_warned_of_once(runs):
    _, results, _ = runs
    assert [len(caught) for caught in results["stock"]] == [1, 0, 0]
    assert "find_unused_parameters=True" in results["stock"][0][0]
    assert results["quiet"] == [[], [], []]


def test_a_model_that_nothing_wraps_is_stopped_on_every_process(tmp_path):
    def work(rank):
        with pytest.raises(surefoot.SurefootError, match="nothing sums their gradients"):
            loop(tmp_path / "run", bare)

    on_ranks(2, tmp_path, work)
    assert surefoot.status(tmp_path / "run")["step"] == 0
