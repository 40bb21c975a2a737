"""The next batch goes to the GPU during the step."""

import threading

import pytest
import torch
from support.feeds import Noisy, Stream, contents, take
from support.gpus import keep_busy
from support.processes import wait_until

import surefoot
from surefoot.data import prefetch


@pytest.fixture
def moves(monkeypatch):
    """The number of each batch that has been moved, and the thread that did it."""
    noted, move = {}, prefetch.PrefetchingFeed._move

    def noting(feed, batch, *rest):
        moved = move(feed, batch, *rest)
        noted[batch.number] = threading.current_thread()
        return moved

    monkeypatch.setattr(prefetch.PrefetchingFeed, "_move", noting)
    return noted


def fit(folder, device, data, loss_fn, **options):
    model = torch.nn.Linear(3, 1).double()
    options |= {"device": device, "batch_size": 2, "seed": 0}
    surefoot.Trainer(folder, model, loss_fn, **options).fit(data, shuffle=False)


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_the_batches_are_those_of_the_cpu_and_moving_is_bounded(device, kind, monkeypatch):
    monkeypatch.setattr(prefetch, "MOVED_BYTES", 17)
    loading = {"batch_size": 4, "micro_batch_size": 1, "persistent": True}
    keep_busy(device)
    batches = take(kind(7), 5, prefetch_to=device, **loading)
    assert contents(batches) == contents(take(kind(7), 5, **loading))
    first, *_, last = batches[0].micro_batches
    assert first.moved.device == device and torch.equal(first.moved.cpu(), first.data)
    assert last.moved is None and last.data.is_pinned()


def test_a_step_finds_the_next_batch_under_way_and_does_not_copy_its_own(
    tmp_path, device, moves, monkeypatch
):
    to, copied_here, seen = torch.Tensor.to, [], []

    def noting(tensor, *arguments, **keywords):
        if tensor.shape == (2, 3) and tensor.is_cpu:
            copied_here.append(tensor)
        return to(tensor, *arguments, **keywords)

    def loss_fn(model, batch):
        seen.append(batch[:, 0].tolist())
        wait_until(lambda: min(len(seen), 2) in moves)
        return model(batch).square().mean()

    monkeypatch.setattr(torch.Tensor, "to", noting)
    fit(tmp_path, device, Noisy(6), loss_fn)
    assert seen == [[0, 1], [2, 3], [4, 5]] and not copied_here
    assert threading.main_thread() not in moves.values()


def test_a_callbacks_change_to_the_data_reaches_the_next_batch(tmp_path, device):
    data, seen = Noisy(6), []

    class Change(surefoot.Callback):
        def after_step(self, trainer, values):
            data.epoch = trainer.step

    def loss_fn(model, batch):
        seen.append(int(batch[0, 1]))
        return model(batch).square().mean()

    fit(tmp_path, device, data, loss_fn, callbacks=[Change()])
    assert seen == [0, 1, 2]


def test_a_failure_to_load_comes_after_the_step_before_it(tmp_path, device):
    class Failing(Noisy):
        def __getitem__(self, index):
            return 1 / 0 if index == 4 else super().__getitem__(index)

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, device, Failing(6), lambda m, x: m(x).square().mean(), save_every=1)
    assert surefoot.status(tmp_path)["step"] == 2
