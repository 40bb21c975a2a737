"""Saves, logs and steps on one GPU, in the test's own process."""

import pytest
import torch
from support.gpus import keep_busy
from support.training import (
    At,
    Augmented,
    Crash,
    cross_entropy,
    events,
    kept,
    logged,
    outcome,
    seeded,
    trainer,
)

import surefoot
from surefoot.checkpoint.buffers import Buffers
from surefoot.checkpoint.snapshot import take
from surefoot.data import to_device
from surefoot.folder.folder import RunFolder
from surefoot.state.state import State


def test_a_deterministic_run_resumes_to_the_same_bits(tmp_path, device):
    def train(name, *callbacks):
        options = {"device": device, "deterministic": True, "save_every": 3, "clip_norm": 1.0}
        trainer(tmp_path / name, callbacks=callbacks, **options).fit(Augmented(), steps=10)

    train("straight")
    with pytest.raises(Crash):
        train("resumed", At(8))
    train("resumed")
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "straight")
    assert events(tmp_path / "resumed", "resume")[0]["level"] == 1
    assert not torch.are_deterministic_algorithms_enabled()


def test_background_saves_equal_blocking_ones(tmp_path, device):
    def loss_fn(model, batch):
        model[0].weight.data.mul_(0.9)
        keep_busy(device)
        return cross_entropy(model, batch)

    def train(folder, **options):
        options |= {"device": device, "deterministic": True, "save_every": 2, "keep": 9}
        trainer(folder, loss_fn, **options).fit(Augmented(), steps=7)
        return [RunFolder(folder).manifest(step).tensors for step in kept(folder)]

    assert train(tmp_path / "a") == train(tmp_path / "b", background_save=False)


@pytest.mark.parametrize("steady", [(), ("big",)])
def test_a_snapshot_is_held_in_reused_buffers_before_the_state_changes(device, steady):
    big, buffers, addresses = torch.zeros(1 << 22, device=device), Buffers(), set()
    for value in (1, 2):
        keep_busy(device)
        big.fill_(value)
        snapshot = take(State({"big": big}), 0)
        buffers.hold(snapshot, steady)
        buffers.finish_copy()
        big.fill_(-1)
        buffers.wait()
        (part,) = snapshot.parts
        assert part.data.is_cpu and part.data.is_pinned() == big.is_cuda
        assert part.data.eq(value).all()
        addresses.add(part.data.data_ptr())
    assert len(addresses) == 1


def test_logging_never_waits_and_loses_nothing(tmp_path, device, waits):
    model = seeded().to(device)
    with surefoot.Run(tmp_path, {"model": model}, progress=False) as run:
        for step in run.steps(6):
            if step <= 1:  # the step after a save is recorded
                waits.clear()
            keep_busy(device)
            run.log(loss=torch.full((), step + 0.5, device=device))
            assert not waits
    assert logged(tmp_path) == [(step + 1, step + 0.5) for step in range(6)]


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 4, "clip_norm": 0.01}])
def test_a_step_waits_once_and_reads_the_right_numbers(tmp_path, device, waits, options):
    counts = []

    class Counting:
        def after_step(self, trainer, values):
            counts.append(len(waits))
            waits.clear()

    def loss_fn(model, batch, info):
        keep_busy(device)
        loss = cross_entropy(model, batch)
        return surefoot.Loss(loss, stats={"mark": loss.new_full((), info.step)})

    fitting = trainer(tmp_path, loss_fn, device=device, callbacks=[Counting()], **options)
    fitting.fit(Augmented(48), steps=5)
    assert max(counts[2:]) <= 1
    assert logged(tmp_path, "mark") == [(step + 1, step) for step in range(5)]


def test_batches_reach_the_device_without_a_wait(device, waits):
    rows = torch.arange(8, pin_memory=device.type == "cuda")
    waits.clear()
    moved = to_device({"rows": [rows], "name": "a"}, device)
    assert not waits
    assert moved["rows"][0].device == device and moved["rows"][0].tolist() == rows.tolist()


def test_a_bad_step_leaves_the_buffers_finite(tmp_path, device):
    fitting = trainer(tmp_path, device=device)
    fitting.fit(Augmented(poisoned=[3]), epochs=1)
    assert len(events(tmp_path, "skip")) == 1
    assert all(value.isfinite().all() for value in fitting.model.state_dict().values())
