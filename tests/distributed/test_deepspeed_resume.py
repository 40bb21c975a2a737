"""Checkpoints under ZeRO: across kills, engines and process counts, and DeepSpeed's own."""

import os
import random
import shutil
import signal
import time
from functools import partial

import pytest
import torch
from support.distributed import Job, free_port
from support.distributed_kills import job_with_kills
from support.distributed_scenarios import (
    Net,
    assert_same_log,
    assert_same_state,
    by_tokens,
    samples,
    saved_state,
    train,
    trainer,
)
from support.distributed_torchrun import Torchrun
from support.zero import STAGES, assert_ran, forking, run_cases, zero
from torch import nn

import surefoot
from surefoot.cli import main
from surefoot.folder.folder import RunFolder

pytestmark = pytest.mark.xdist_group("deepspeed-resume")


def run_all(size, root, cases):
    results = run_cases(size, root, cases)
    for ranks in results.values():
        assert_ran(ranks)
    return results


# Kills


def job(folder, stage, **changes):
    return train(folder, "dropout", zero(stage), steps=8, save_every=2, **changes)


@pytest.mark.parametrize(
    ("stage", "size"),
    [(3, 2), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, 2), (2, 3), (3, 3)])],
)
def test_torchrun_restarts_to_the_same_bits(tmp_path, stage, size):
    port, work = free_port(), partial(job_with_kills, job, tmp_path / "run", stage, size, in_save=5)
    options = [f"--nproc-per-node={size}", "--max-restarts=2", f"--master-port={port}"]
    with forking():
        Torchrun(tmp_path / "log", work, *options, hosts=port).ok()
    run_all(size, tmp_path, {"straight": partial(job, tmp_path / "straight", stage)})
    assert_same_state(tmp_path / "run", tmp_path / "straight", within=0)
    assert_same_log(tmp_path / "run", tmp_path / "straight", within=0)
    events = RunFolder(tmp_path / "run").events.read()
    assert [event["level"] for event in events if event["event"] == "resume"] == [1, 1]


def with_norm():
    net = Net()
    net.norm = nn.BatchNorm1d(6)
    net.body.insert(1, net.norm)
    net.embed.requires_grad_(False)
    return net


def test_one_trainer_outlives_a_signal_to_one_rank_and_an_error(tmp_path, monkeypatch):
    errors = [ZeroDivisionError]
    # With no step after its save, the stop leaves the saved weights in the model.
    monkeypatch.setattr("surefoot.run.checks._LONGEST_EXTRA_STEP_SECONDS", 0)

    def signalling(model, batch, info):
        if info.step == 1 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGUSR1)
        if info.step == 3 and errors:
            raise errors.pop()
        return by_tokens(model, batch)

    def work():
        options = {"strategy": zero(3), "model": with_norm}
        made = trainer(tmp_path / "run", loss_fn=signalling, **options)
        with pytest.raises(surefoot.Stopped):
            made.fit(samples(), steps=4)
        weights = surefoot.load_weights(tmp_path / "run")
        torch.testing.assert_close(made.model.state_dict(), weights, rtol=0, atol=0)
        stopped_at = made.step
        with pytest.raises(ZeroDivisionError):
            made.fit(samples(), steps=4)
        assert made.model.head.weight.isnan().all()
        made.fit(samples(), steps=4)
        train(tmp_path / "straight", steps=4, **options)
        return stopped_at

    assert run_all(2, tmp_path, {"case": work})["case"] == [2, 2]
    assert_same_state(tmp_path / "run", tmp_path / "straight", within=0)
    assert sum("frozen" in file for file in RunFolder(tmp_path / "run").resolve("last").files) == 2


def test_a_hung_rank_is_named(tmp_path):
    def work(rank):
        def loss_fn(model, batch, info):
            time.sleep(600 * (info.step == 2 and rank == 1))
            return by_tokens(model, batch)

        train(tmp_path / "run", strategy=zero(3), loss_fn=loss_fn, watchdog=4)

    with forking():
        hung = Job(2, tmp_path, work)
    assert hung.wait(90) == [1, 1]
    assert "Rank 1 has kept the others waiting" in hung.output(0)


# Other engines and process counts

ENGINES = {"ddp": "ddp", "fsdp": "fsdp", **{f"zero{stage}": zero(stage) for stage in STAGES}}
PAIRS = [("ddp", "zero1"), ("ddp", "zero3"), ("fsdp", "zero2"), ("fsdp", "zero3")]
PAIRS += [("zero1", "fsdp"), ("zero2", "ddp"), ("zero3", "ddp"), ("zero3", "fsdp")]
PAIRS += [("zero1", "zero3"), ("zero3", "zero2")]


def go_on(folder, strategy, steps, **changes):
    return train(folder, "tied", strategy, steps=steps, eval_every=3, **changes)


def idle_at_first(model, batch, info):
    """A step of weight 0 changes nothing, so its checkpoint holds exactly what was loaded."""
    loss = by_tokens(model, batch)
    loss.weight = 0 if info.training and info.step == 3 else loss.weight
    return loss


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    root = tmp_path_factory.mktemp("moved")
    go = partial(go_on, loss_fn=idle_at_first, keep_every=4)
    run_all(1, root, {"straight": partial(go, root / "straight", "single", 5)})
    run_all(2, root, {old: partial(go, root / old, ENGINES[old], 3) for old in ENGINES})
    for size in (1, 3):
        cases = {}
        for old, new in PAIRS:
            folder = shutil.copytree(root / old, root / f"{old}-{new}-{size}")
            cases[folder.name] = partial(go, folder, ENGINES[new], 5)
        run_all(size, root, cases)
    return root


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("old", "new"), PAIRS)
def test_saved_on_two_and_resumed_elsewhere(moved, old, new, size):
    folder = moved / f"{old}-{new}-{size}"
    torch.testing.assert_close(saved_state(folder, 4), saved_state(moved / old), rtol=0, atol=0)
    assert_same_state(folder, moved / "straight")
    assert_same_log(folder, moved / "straight")


@pytest.mark.parametrize("stage", STAGES)
def test_the_trees_are_those_of_other_engines(moved, stage):
    ours, theirs = (RunFolder(moved / name).resolve("last") for name in (f"zero{stage}", "ddp"))
    for entry in ("model", "optimizer"):
        assert ours.state["entries"][entry] == theirs.state["entries"][entry]
    assert ours.tensors["model/head.weight"] == ours.tensors["model/embed.weight"]


def test_a_branch_takes_new_settings(moved, tmp_path):
    optimizers = {"rate": {"name": "AdamW", "lr": 0.02, "eps": 1e-6}, "kind": "sgd"}
    cases = {}
    for name, optimizer in optimizers.items():
        for each in (name, f"{name}-alone"):
            surefoot.branch(moved / "zero2", tmp_path / each, step=3)
        cases[name] = partial(go_on, tmp_path / name, zero(3), 5, optimizer=optimizer)
        go_on(tmp_path / f"{name}-alone", "single", 5, optimizer=optimizer)
    run_all(2, tmp_path, cases)
    for name in optimizers:
        assert_same_state(tmp_path / name, tmp_path / f"{name}-alone")


# DeepSpeed's own checkpoints

SETTINGS = {"lr": 0.01, "eps": 1e-6, "betas": (0.9, 0.98), "weight_decay": 0.01}
ROWS = samples(6)


def by_name(model):
    """SaProt's two groups."""
    named = list(model.named_parameters())
    exempt = [p for name, p in named if "bias" in name or "norm" in name]
    rest = [p for name, p in named if not ("bias" in name or "norm" in name)]
    return [{"params": rest}, {"params": exempt, "weight_decay": 0.0}]


def by_samples(model, batch):
    return nn.functional.cross_entropy(model(batch[0]).mean(1), batch[1][:, 0])


class Task(nn.Module):
    """In the place of SaProt's LightningModule."""

    def __init__(self):
        super().__init__()
        self.model = Net(tied=True)

    def forward(self, batch):
        return by_samples(self.model, batch)


def saprot(folder, stage):
    """Plain DeepSpeed, with no surefoot: three steps, a save, and two more steps."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(1)
    task, rank = Task(), int(os.environ["RANK"])
    config = {"train_batch_size": 6, "gradient_clipping": 0.0, **zero(stage)["config"]}
    optimizer = torch.optim.AdamW(by_name(task.model), **SETTINGS)
    engine, *_ = deepspeed.initialize(model=task, optimizer=optimizer, config=config)
    batch = torch.utils.data.default_collate(ROWS[rank::2])
    for step in range(5):
        if step == 3:
            engine.save_checkpoint(str(folder), tag="deepspeed_ckpt")
            fields = {"global_step": 3, "epoch": 3, "best_value": 0.5}
            if rank == 0:
                torch.save(
                    {"model": task.model.state_dict(), **fields}, folder / f"{folder.name}.pt"
                )
        engine.backward(engine(batch))
        engine.step()
    named = task.model.named_parameters(remove_duplicate=False)
    return {name: deepspeed.utils.safe_get_full_fp32_param(p).tolist() for name, p in named}


def go_on_from_import(folder, strategy):
    options = {"optimizer": {"name": "AdamW", **SETTINGS}, "loss_fn": by_samples, "batch_size": 6}
    return trainer(folder, "tied", strategy, **options).fit(ROWS, steps=5).step


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    root = tmp_path_factory.mktemp("imported")
    wanted = run_all(2, root, {str(s): partial(saprot, root / f"old{s}", s) for s in STAGES})
    cases = {}
    for stage in STAGES:
        for name in ("single", "deepspeed"):
            surefoot.import_checkpoint(root / f"old{stage}", root / f"{name}{stage}")
        go_on_from_import(root / f"single{stage}", "single")
        cases[str(stage)] = partial(go_on_from_import, root / f"deepspeed{stage}", zero(stage))
    run_all(3, root, cases)
    return root, wanted


@pytest.mark.parametrize("name", ["single", "deepspeed"])
@pytest.mark.parametrize("stage", STAGES)
def test_an_imported_checkpoint_goes_on_as_deepspeed_would_have(imported, stage, name):
    root, wanted = imported
    weights = {key: torch.tensor(value) for key, value in wanted[str(stage)][0].items()}
    found = surefoot.load_weights(root / f"{name}{stage}")
    torch.testing.assert_close(found, weights, rtol=0, atol=1e-5)
    assert [line["step"] for line in RunFolder(root / f"{name}{stage}").metrics.read()] == [4, 5]


def test_the_protein_recipe_trains_under_deepspeed(tmp_path):
    pytest.importorskip("transformers").EsmModel  # noqa: B018  (loaded once, not in every fork)
    pytest.importorskip("torchmetrics")
    draw = random.Random(0)
    rows = [
        f"{''.join(draw.choices('ADEGKLS', k=draw.randint(4, 9)))},{i % 2}\n" for i in range(30)
    ]
    (tmp_path / "data.csv").write_text("sequence,label\n" + "".join(rows))

    def command(name, *settings):
        tiny = ["model=scratch", "scratch.layers=1", "scratch.width=16", "micro_batch_size=4"]
        tiny += ["steps=3", "batch_size=8", "optimizer.eps=1e-4", "seed=0"]
        places = ["--out", str(tmp_path / name), "--data", str(tmp_path / "data.csv")]
        return main(["train", "protein", *places, *tiny, *settings])

    alone = run_all(1, tmp_path, {"alone": partial(command, "alone")})
    work = partial(command, "run", "strategy.name=deepspeed", "strategy.stage=3")
    assert alone | run_all(2, tmp_path, {"run": work}) == {"alone": [0], "run": [0, 0]}
    assert_same_state(tmp_path / "run", tmp_path / "alone")
