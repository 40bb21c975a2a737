"""Large weights and moments are copied after a save has returned. No write may reach that copy."""

import threading

import pytest
import torch
from support.training import kept, seeded
from torch import nn

import surefoot
from surefoot.checkpoint.buffers import Buffers
from surefoot.checkpoint.tensors import KNOWN_TORCH
from surefoot.folder.folder import RunFolder

pytestmark = pytest.mark.skipif(not KNOWN_TORCH, reason="nothing is borrowed with this torch")

WIDTH = 256  # a weight is just large enough to be borrowed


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
    """`prepare(model, optimizer)` gives what each step does before its forward pass."""
    model = seeded(build)
    optimizer = torch.optim.AdamW(model.parameters())
    meddle, addresses = prepare(model, optimizer), set()
    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, state, save_every=2, keep=9, progress=False, **options) as run:
        for step in run.steps(7):
            meddle(step)
            model(torch.randn(4, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            addresses.add(model[0].weight.data_ptr())
    assert not any(map(torch._C._is_cow_tensor, model.parameters()))
    return checkpoints(folder), len(addresses)


def nothing(model, optimizer):
    return lambda step: None


def through_data(model, optimizer):
    return lambda step: model[0].weight.data.mul_(0.9)


def through_an_old_view_from_step_4(model, optimizer):
    row = model[0].weight.detach()[3]
    return lambda step: step >= 4 and row.add_(1)


def through_an_old_array(model, optimizer):
    array = model[0].weight.detach().numpy()
    return lambda step: array.__imul__(0.9)


def through_a_new_array_at_step_4(model, optimizer):
    return lambda step: step == 4 and model[0].weight.detach().numpy().__imul__(0.9)


def in_shared_memory(model, optimizer):
    model[0].share_memory()
    return lambda step: None


def the_moments(model, optimizer):
    return lambda step: step and optimizer.state[model[0].weight]["exp_avg"].data.zero_()


def by_another_tensor(model, optimizer):
    return lambda step: setattr(model[0].weight, "data", model[0].weight.data * 0.9)


@pytest.mark.parametrize(
    ("prepare", "loans", "addresses"),
    [
        (nothing, [6, 6, 6], 1),
        (through_data, [5, 5, 5], 1),  # found in the first step, before any buffer exists
        (through_an_old_view_from_step_4, [6, 6, 5], 2),
        (through_an_old_array, [5, 5, 5], 1),
        (through_a_new_array_at_step_4, [6, 6, 5], 2),
        (in_shared_memory, [5, 5, 5], 1),
        (the_moments, [6, 5, 5], 1),
        (by_another_tensor, [6, 6, 6], None),
    ],
)
def test_checkpoints_equal_those_of_blocking_saves(tmp_path, put_off, prepare, loans, addresses):
    blocking, _ = train(tmp_path / "blocking", prepare, background_save=False)
    overlapped, found = train(tmp_path / "overlapped", prepare)
    assert list(blocking) == [0, 2, 4, 6, 7]
    assert overlapped == blocking
    assert put_off == loans
    assert addresses in (found, None)


def test_nothing_is_borrowed_from_a_loop_that_updates_by_hand(tmp_path, put_off):
    model = seeded(build)
    with surefoot.Run(tmp_path, {"model": model}, save_every=1, progress=False) as run:
        for _ in run.steps(3):
            model[0].weight.data.add_(1)
    assert put_off == [0, 0]


def test_saves_with_no_update_between_them_move_nothing(tmp_path, put_off):
    model = seeded(build)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    address = model[0].weight.data_ptr()
    with surefoot.Run(tmp_path, state, save_every=1, progress=False) as run:
        for _ in run.steps(4):
            pass
    assert put_off == [2, 2, 2]
    assert model[0].weight.data_ptr() == address


@pytest.mark.parametrize("optimizer", [{"name": "AdamW"}, torch.optim.AdamW])
def test_a_trainer_borrows_the_weights_that_its_forward_pass_only_reads(
    tmp_path, put_off, optimizer
):
    def fit(folder, **options):
        def model():
            return nn.Sequential(nn.Embedding(WIDTH, WIDTH, max_norm=1.0), *build())

        options |= {"optimizer": optimizer, "batch_size": 8, "save_every": 2, "keep": 9}
        fitting = surefoot.Trainer(folder, model, lambda m, x: m(x).sum(), seed=0, **options)
        fitting.fit(torch.arange(WIDTH), steps=5)
        return checkpoints(folder)

    assert fit(tmp_path / "overlapped") == fit(tmp_path / "blocking", background_save=False)
    # The state of a named optimizer needs no loan, as no code of the user's can reach it.
    assert put_off == [2 if isinstance(optimizer, dict) else 8] * 2
