"""Large moments are copied after a save has returned. No write may reach that copy."""

import threading

import numpy as np
import pytest
import torch
from support.training import kept, seeded
from torch import nn

import surefoot
from surefoot.checkpoint.buffers import Buffers
from surefoot.checkpoint.tensors import KNOWN_TORCH
from surefoot.folder.folder import RunFolder

pytestmark = pytest.mark.skipif(not KNOWN_TORCH, reason="nothing is borrowed with this torch")

WIDTH = 256  # a moment is just large enough to be borrowed


@pytest.fixture
def put_off(monkeypatch):
    """Keeps the saving thread from copying before the update, and counts each save's loans."""
    hold, settle, wait = Buffers.hold, Buffers.settle, Buffers.wait
    counts, settled = [], threading.Event()
    settled.set()

    def holding(self, *arguments):
        hold(self, *arguments)
        counts.append(len(self.loans._open))
        if self.unsettled:
            settled.clear()

    def settling(self):
        settle(self)
        settled.set()

    def waiting(self):
        assert settled.wait(60)
        wait(self)

    for name, method in {"hold": holding, "settle": settling, "wait": waiting}.items():
        monkeypatch.setattr(Buffers, name, method)
    return counts


def build():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def checkpoints(folder):
    manifests = map(RunFolder(folder).manifest, kept(folder))
    return {m.step: {name: r.pieces for name, r in m.tensors.items()} for m in manifests}


def train(folder, prepare, **options):
    """`prepare(moment)` gives what each step does before its forward pass, from the second on."""
    model = seeded(build)
    optimizer = torch.optim.AdamW(model.parameters())
    state, addresses, meddle = {"model": model, "optimizer": optimizer}, set(), None
    with surefoot.Run(folder, state, save_every=2, keep=9, progress=False, **options) as run:
        for step in run.steps(7):
            assert not any(map(torch._C._is_cow_tensor, model.parameters()))
            if step:
                moment = optimizer.state[model[0].weight]["exp_avg"]
                meddle = meddle or prepare(moment)
                meddle(step)
            model(torch.randn(4, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step:
                assert not torch._C._is_cow_tensor(moment)
                addresses.add(moment.data_ptr())
    return checkpoints(folder), len(addresses)


def nothing(moment):
    return lambda step: None


def through_data(moment):
    return lambda step: moment.data.mul_(0.9)


def through_a_new_array_at_step_4(moment):
    return lambda step: step == 4 and moment.numpy().__imul__(0.9)


def through_an_old_view(moment):
    row = moment[3]
    return lambda step: row.add_(1)


def through_an_old_array(moment):
    array = moment.numpy()
    return lambda step: array.__imul__(0.9)


def through_dlpack(moment):
    alias = torch.from_dlpack(np.from_dlpack(moment.detach()))
    return lambda step: alias.mul_(0.9)


def in_shared_memory(moment):
    moment.share_memory_()
    return lambda step: None


@pytest.mark.parametrize(
    ("prepare", "loans", "addresses"),
    [
        (nothing, [4, 4, 4], 1),
        (through_data, [4, 3, 3], 2),
        (through_a_new_array_at_step_4, [4, 4, 3], 2),
        (through_an_old_view, [3, 3, 3], 1),
        (through_an_old_array, [3, 3, 3], 1),
        (through_dlpack, [3, 3, 3], 1),
        (in_shared_memory, [3, 3, 3], 1),
    ],
)
def test_checkpoints_equal_those_of_blocking_saves(tmp_path, put_off, prepare, loans, addresses):
    blocking, _ = train(tmp_path / "blocking", prepare, background_save=False)
    assert list(blocking) == [0, 2, 4, 6, 7]
    assert train(tmp_path / "overlapped", prepare) == (blocking, addresses)
    assert put_off == loans


def test_saves_with_no_update_between_them_move_nothing(tmp_path, put_off):
    model = seeded(build)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    moment = optimizer.state[model[0].weight]["exp_avg"]
    address, state = moment.data_ptr(), {"model": model, "optimizer": optimizer}
    with surefoot.Run(tmp_path, state, save_every=1, progress=False) as run:
        for _ in run.steps(4):
            pass
    assert put_off == [4, 4, 4]
    assert moment.data_ptr() == address


@pytest.mark.parametrize(("optimizer", "loans"), [({"name": "AdamW"}, 0), (torch.optim.AdamW, 4)])
def test_a_trainer_borrows_the_state_that_code_could_reach(tmp_path, put_off, optimizer, loans):
    def fit(folder, **options):
        options |= {"optimizer": optimizer, "batch_size": 8, "save_every": 2, "keep": 9}
        fitting = surefoot.Trainer(folder, build, lambda m, x: m(x).sum(), seed=0, **options)
        fitting.fit(torch.eye(WIDTH), steps=5)
        return checkpoints(folder)

    assert fit(tmp_path / "overlapped") == fit(tmp_path / "blocking", background_save=False)
    assert put_off == [loans] * 2


def test_two_optimizers_that_update_at_other_steps(tmp_path, put_off):
    def train(folder, **options):
        model = seeded(build)
        first, second = (torch.optim.AdamW(model[index].parameters()) for index in (0, 2))
        state = {"model": model, "first": first, "second": second}
        with surefoot.Run(folder, state, save_every=3, keep=9, progress=False, **options) as run:
            for step in run.steps(10):
                model(torch.randn(4, WIDTH)).square().mean().backward()
                for optimizer, every in ((first, 2), (second, 3)):
                    if step % every == 0:
                        optimizer.step()
                        optimizer.zero_grad()
        return checkpoints(folder)

    assert train(tmp_path / "overlapped") == train(tmp_path / "blocking", background_save=False)
    assert put_off and set(put_off) == {4}
