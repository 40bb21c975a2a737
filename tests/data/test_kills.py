"""Each kind of data through `Run` and `Trainer`, under real SIGKILL."""

import json
import os
import signal

import psutil
import pytest
import torch
import torch.distributed as dist
from support.feeds import Noisy, Resumable, Stream, flat, start_processes
from support.processes import Child, die, wait_until
from torch import nn
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler, random_split

import surefoot

OPTIONS = {"seed": 0, "save_every": 1, "progress": False, "background_save": False}


def loss_of(model, batch):
    return model(batch[:, :1].float() / 10 + batch[:, 1:].float().sum(1, keepdim=True)).sin().mean()


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 1))


def watch(folder, step, batch, kill_in):
    """Note what a step trains on, and die inside step `kill_in`."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    with open(f"{folder}.seen{rank}", "a") as file:
        print(json.dumps([step, batch.tolist()]), file=file)
    if step == kill_in:
        with open(f"{folder}.workers", "a") as file:
            print(*(child.pid for child in psutil.Process().children()), file=file)
        die()


def with_run(folder, data, kill_in=None, save_every=1, **options):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = {"model": model, "optimizer": optimizer}
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    with surefoot.Run(folder, state=state, **OPTIONS | {"save_every": save_every}) as run:
        for batch in run.batches(data(), **options):
            watch(folder, run.step, batch, kill_in)
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()


def with_trainer(folder, data, kill_in=None, save_every=1, batch_size=None, **options):
    def loss_fn(model, batch, info):
        watch(folder, info.step, batch, kill_in)
        return loss_of(model, batch)

    settings = OPTIONS | {"save_every": save_every, "batch_size": batch_size}
    optimizer = {"name": "SGD", "lr": 0.1, "momentum": 0.9}
    surefoot.Trainer(folder, build, loss_fn, optimizer=optimizer, **settings).fit(data(), **options)


def seen(folder, rank=0):
    """The batch of each step. A step that ran twice must have had the same one."""
    batches = {}
    with open(f"{folder}.seen{rank}") as file:
        for step, batch in map(json.loads, file):
            assert batches.setdefault(step, batch) == batch
    return [batches[step] for step in range(len(batches))]


def assert_no_worker_is_left(folder):
    def gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with open(f"{folder}.workers") as file:
        pids = file.read().split()
    wait_until(lambda: all(map(gone, pids)), 30)
    return len(pids)


def survive(train, tmp_path, data, kills, **options):
    """Train straight and under kills, check that the two agree, and return the batches."""
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    assert Child(train, straight, data, **options | {"save_every": 1000}).wait() == 0
    for step in kills:
        assert Child(train, killed, data, step, **options).wait() == -signal.SIGKILL
        assert_no_worker_is_left(killed)
    assert Child(train, killed, data, **options).wait() == 0
    assert seen(killed) == seen(straight)
    assert surefoot.status(killed)["fingerprint"] == surefoot.status(straight)["fingerprint"]
    return seen(killed)


def numbers(batches):
    return [int(row[0]) for row in flat(batches)]


both = pytest.mark.parametrize("train", [with_run, with_trainer])


@both
def test_epoch_dependent_data_killed_after_an_epochs_last_save_and_inside_one(train, tmp_path):
    def data():
        return Subset(Noisy(9), range(7))

    batches = survive(train, tmp_path, data, [3, 5], batch_size=3, epochs=3, workers=2)
    epochs = [batches[first : first + 3] for first in (0, 3, 6)]
    assert len(batches) == 9 and len({tuple(numbers(epoch)) for epoch in epochs}) == 3
    for number, epoch in enumerate(epochs):
        assert sorted(numbers(epoch)) == list(range(7))
        assert {row[1] for row in flat(epoch)} == {number}
    assert assert_no_worker_is_left(tmp_path / "killed") == 4


@both
def test_a_stream_of_10_reaches_25_steps_when_killed_at_12(train, tmp_path):
    batches = survive(
        train, tmp_path, lambda: Stream(10), [12], batch_size=1, steps=25, save_every=4
    )
    assert numbers(batches) == [*range(10), *range(10), *range(5)]


@both
def test_a_stateful_stream_with_persistent_workers_killed_3_batches_from_its_end(train, tmp_path):
    def data():
        return DataLoader(Resumable(12), batch_size=2, num_workers=2, persistent_workers=True)

    batches = survive(train, tmp_path, data, [3], epochs=3, save_every=3)
    assert numbers(batches) == [0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11] * 3


def test_a_stateful_stream_is_not_read_again(tmp_path):
    stream = Resumable(12)
    assert Child(with_run, tmp_path / "a", lambda: stream, 3, batch_size=2, epochs=1).wait() == -9
    with_run(tmp_path / "a", lambda: stream, batch_size=2, epochs=1)
    assert min(stream.loaded[:-1]) == 6  # The last read only checks how the stream starts over.


@both
def test_a_custom_sampler(train, tmp_path):
    def data():
        return DataLoader(Noisy(7), batch_size=2, sampler=WeightedRandomSampler([1] * 7, 6))

    assert len(survive(train, tmp_path, data, [5], epochs=3, save_every=2)) == 9


@both
def test_token_budgets(train, tmp_path):
    options = {"lengths": [1, 5, 2, 2, 6, 3, 1, 4], "max_tokens": 8, "epochs": 2}
    batches = survive(train, tmp_path, lambda: Noisy(8), [7], save_every=2, **options)
    assert sorted(numbers(batches)) == sorted([*range(8)] * 2)


@both
def test_streams_of_2_and_3_batches_on_two_processes(train, tmp_path):
    def data():
        return Resumable(4 + 2 * dist.get_rank(), first=10 * dist.get_rank())

    def statuses(name, kill_in=None):
        def work():
            train(tmp_path / name, data, kill_in, batch_size=4, epochs=3)

        return [child.wait() for child in start_processes(2, tmp_path, work)]

    assert statuses("straight") == [0, 0]
    assert -signal.SIGKILL in statuses("killed", 3)
    assert statuses("killed") == [0, 0]
    for rank in (0, 1):
        assert seen(tmp_path / "killed", rank) == seen(tmp_path / "straight", rank)
        assert numbers(seen(tmp_path / "killed", rank)) == [10 * rank + n for n in range(4)] * 3


@both
def test_an_unseeded_split_is_refused_on_resume(train, tmp_path):
    def data():
        generator = torch.Generator().manual_seed(os.getpid())
        return random_split(Noisy(100), [90, 10], generator)[0]

    assert Child(train, tmp_path / "a", data, 2, batch_size=2, epochs=1).wait() == -signal.SIGKILL
    with pytest.raises(surefoot.SurefootError, match="subset"):
        train(tmp_path / "a", data, batch_size=2, epochs=1)


def test_sigterm_to_the_whole_group_saves_the_step_and_ends_the_workers(tmp_path):
    def job():
        model = build()
        with surefoot.Run(tmp_path / "a", state={"model": model}, progress=False) as run:
            for _ in run.batches(Noisy(40), batch_size=1, epochs=1, workers=2):
                if run.step == 2:
                    workers = " ".join(str(child.pid) for child in psutil.Process().children())
                    (tmp_path / "a.workers").write_text(workers)
                    os.killpg(0, signal.SIGTERM)

    assert Child(job).wait() == 128 + signal.SIGTERM
    assert surefoot.status(tmp_path / "a")["step"] == 3
    assert assert_no_worker_is_left(tmp_path / "a") == 2
