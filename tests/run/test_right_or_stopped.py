"""A script that ends well has its result, and any other ends with an error."""

import contextlib
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.distributed import run_cases
from support.training import Crash, events, kept
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import surefoot


def counter():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    return model


@pytest.mark.parametrize("form", ["steps", "batches", "epochs"])
def test_break_keeps_the_training(tmp_path, form):
    for _ in range(2):
        with surefoot.Run(tmp_path, {"model": (model := counter())}) as run:
            loops = {
                "steps": lambda: run.steps(99),
                "batches": lambda: run.batches(torch.ones(8), 2, epochs=9),
                "epochs": lambda: (x for _ in run.epochs(9) for x in run.batches(torch.ones(8), 2)),
            }
            for _ in loops[form]():
                model.weight.data += 1
                if model.weight == 6:
                    break
        status = surefoot.status(tmp_path)
        assert (status["finished"], status["step"]) == (True, 6)
        assert surefoot.load_weights(tmp_path)["weight"] == model.weight == 6


def test_break_in_the_inner_loop_goes_on_with_the_next_epoch(tmp_path):
    seen = []
    with surefoot.Run(tmp_path, {"model": counter()}) as run:
        for epoch in run.epochs(3):
            for number, _ in enumerate(run.batches(torch.ones(8), 2)):
                seen.append((epoch, number))
                if number == epoch:
                    break
    assert seen == [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]
    assert surefoot.status(tmp_path)["finished"] and kept(tmp_path)[-1] == 6


def test_an_error_that_the_block_catches_from_surefoot_saves_nothing(tmp_path):
    model = counter()
    with surefoot.Run(tmp_path, {"model": model}) as run, pytest.raises(surefoot.SurefootError):
        for _ in run.steps(9):
            model.weight.data += torch.nan
            run.log(loss=torch.nan)
    assert kept(tmp_path) == [0]


def test_a_nan_is_seen_under_any_name(tmp_path):
    totals = {"a::_b": torch.zeros(1)}
    with (
        pytest.raises(surefoot.SurefootError, match="totals/a::_b"),
        surefoot.Run(tmp_path, {"totals": totals}) as run,
    ):
        for _ in run.steps(2):
            totals["a::_b"] += torch.nan


def fit(folder, loss, steps=6, **options):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
    options = {"batch_size": 8, "seed": 0, "progress": False} | options
    surefoot.Trainer(folder, lambda: nn.Linear(4, 1), loss, **options).fit(data, steps=steps)
    return surefoot.status(folder)["fingerprint"]


@pytest.mark.parametrize(
    ("every", "steps", "ends_at"), [(3, 12, 12), (3, 900, 202), (5, 300, None)]
)
def test_a_run_that_skips_a_large_share_is_an_error(tmp_path, every, steps, ends_at):
    reached = []

    def loss(model, batch, info):
        reached.append(info.step + 1)
        return model(batch[0]).mean() * (1 if info.step % every else torch.nan)

    if ends_at is None:
        fit(tmp_path, loss, steps)
    else:
        with pytest.raises(surefoot.SurefootError, match="More than a quarter"):
            fit(tmp_path, loss, steps)
    assert (reached[-1], surefoot.status(tmp_path)["finished"]) == (ends_at or steps, not ends_at)


def test_a_redone_step_gets_its_batch_as_it_was_loaded(tmp_path):
    def loss(faults):
        return lambda model, batch, info: (
            (model(batch[0].mul_(2)) - batch[1]).square().mean() * faults.pop(info.step, 1)
        )

    assert fit(tmp_path / "a", loss({})) == fit(tmp_path / "b", loss({2: torch.nan}))
    assert [each["step"] for each in events(tmp_path / "b", "redo")] == [3]


def test_a_batch_loss_may_change_its_batch_in_place(tmp_path):
    def loss(double):
        return surefoot.BatchLoss(lambda model, batch: model(double(batch[0], 2)), torch.var)

    in_place = fit(tmp_path / "a", loss(torch.Tensor.mul_), micro_batch_size=4)
    assert in_place == fit(tmp_path / "b", loss(torch.mul), micro_batch_size=4)


def test_a_hole_in_a_copied_log_is_reported(tmp_path, caplog):
    def train(crash_at=None):
        options = {"save_every": 5, "background_save": False}
        with surefoot.Run(tmp_path / "run", {"model": counter()}, **options) as run:
            for step in run.steps(20):
                run.log(loss=1.0)
                if step == 6:
                    shutil.copy(tmp_path / "run/metrics.jsonl", tmp_path / "early")
                if step == crash_at:
                    raise Crash

    with pytest.raises(Crash):
        train(12)
    shutil.copy(tmp_path / "early", tmp_path / "run/metrics.jsonl")
    train()
    (gap,) = events(tmp_path / "run", "gap")
    assert gap["step"] == 10 and f"lacks steps {gap['first']} to 10" in caplog.text


@pytest.mark.lapse
def test_processes_whose_gradients_nobody_sums_are_stopped(tmp_path):
    def train(name, wrap=lambda model: model, average_every=None, shares=True):
        model = wrap(counter())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with surefoot.Run(tmp_path / name, {"model": model, "optimizer": optimizer}) as run:
            data = torch.arange(64.0)[:, None]
            for x in run.batches(data, 8) if shares else run.steps(8):
                model(x if shares else torch.rand(1)).sum().backward()
                optimizer.step()
                if average_every and run.step % average_every == average_every - 1:
                    torch.distributed.all_reduce(model.weight.data.div_(2))
        return surefoot.status(tmp_path / name)["finished"]

    cases = {
        "alone": lambda: train("alone"),
        "ddp": lambda: train("ddp", nn.parallel.DistributedDataParallel),
        "local": lambda: train("local", average_every=3),
        "ensemble": lambda: train("ensemble", shares=False),
    }
    results = run_cases(2, tmp_path, cases)
    assert all("nothing sums their gradients" in each["message"] for each in results.pop("alone"))
    assert all(each[0] for each in results.values())


def test_break_between_two_epochs_keeps_the_training(tmp_path):
    with surefoot.Run(tmp_path, {"model": (model := counter())}) as run:
        for epoch in run.epochs(9):
            if epoch == 2:
                break
            for _ in run.batches(torch.ones(8), 2):
                model.weight.data += 1
    assert surefoot.status(tmp_path)["finished"]
    assert surefoot.load_weights(tmp_path)["weight"] == 8


def test_an_interrupt_that_the_block_catches_finishes_nothing(tmp_path):
    run = surefoot.Run(tmp_path, {"model": counter()})
    with pytest.raises(surefoot.Stopped), run, contextlib.suppress(KeyboardInterrupt):
        for _ in run.steps(9):
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
    assert not surefoot.status(tmp_path)["finished"]


def by_epoch(folder, values, epochs=3, resample=False):
    loader = DataLoader(TensorDataset(torch.tensor(values)), 2)
    with surefoot.Run(folder, {"model": counter()}) as run:
        for epoch in run.epochs(epochs):
            if resample:
                loader.dataset.tensors[0].fill_(epoch)
            list(run.batches(loader))


@pytest.mark.parametrize("epochs", [3, 4])
def test_a_loop_over_epochs_knows_its_data_when_it_is_finished(tmp_path, epochs):
    by_epoch(tmp_path, [1, 2, 3, 4])
    with pytest.raises(surefoot.SurefootError, match="The samples have changed"):
        by_epoch(tmp_path, [1, 2, 3, 5], epochs)
    by_epoch(tmp_path, [1, 2, 3, 4], epochs)
    assert kept(tmp_path)[-1] == 2 * epochs


def test_a_loop_over_epochs_may_resample_its_data_in_place(tmp_path):
    for epochs in (3, 3, 4):
        by_epoch(tmp_path, [1, 2, 3, 4], epochs, resample=True)
    assert kept(tmp_path)[-1] == 8


class Labelled(torch.utils.data.Dataset):
    def __init__(self, last):
        self.labels = {str(index): index == last for index in range(32)}
        self.notes = np.array([("a", 1)] * 32, [("name", object), ("count", int)])

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.labels[str(index)]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: DataLoader(torch.ones(32), 2, sampler=[n, n + 1]),
        lambda n: DataLoader(torch.ones(4), 2, sampler=WeightedRandomSampler([n, 1, 1, 1], 4)),
        lambda n: DataLoader([SimpleNamespace(x=n)] * 4, 2, collate_fn=lambda rows: rows[0].x),
        lambda n: DataLoader(Labelled(n), 2),
    ],
)
def test_another_fold_is_refused(tmp_path, make):
    def train(fold):
        with surefoot.Run(tmp_path, {"model": counter()}) as run:
            return len(list(run.batches(make(fold))))

    assert train(1) and not train(1)
    with pytest.raises(surefoot.SurefootError, match="The samples have changed"):
        train(2)


def test_a_rare_augmentation_with_entropy_in_a_closure_is_level_2(tmp_path):
    for steps in (2, 4):
        generator = np.random.default_rng()

        def collate(rows):
            return torch.stack(rows) + (generator.random() < 1e-9)  # noqa: B023

        with surefoot.Run(tmp_path, {"model": counter()}) as run:
            list(run.batches(torch.ones(8), 2, steps=steps, collate_fn=collate))
    assert events(tmp_path, "resume")[0]["level"] == 2
