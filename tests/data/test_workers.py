"""Worker processes change no result, and live exactly as long as they should."""

import ctypes
import multiprocessing
import os
import signal
import time
from multiprocessing import util

import psutil
import pytest
import torch
from support.feeds import ALONE, Noisy, contents, flat, ids, noise, take, walk
from support.processes import Child, wait_until
from support.supervised import gone
from torch.utils.data import DataLoader

from surefoot.data import Cursor, Loading, open_feed
from surefoot.errors import TrainingError


class Calls:
    """A data set whose samples are the results of a function."""

    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("data", [Noisy(7), Calls(lambda index: index + noise(), 7)])
def test_batches_are_the_same_with_workers_also_after_a_rollback(data, persistent):
    straight = take(data, 9, batch_size=3, micro_batch_size=2)
    feed = open_feed(data, Loading(3, 2, workers=2, persistent=persistent), 0, ALONE)
    assert contents(walk(feed, Cursor(), 6)) == contents(straight[:6])
    assert contents(walk(feed, straight[0].after, 8)) == contents(straight[1:])
    feed.close()


def test_tensors_of_any_kind_arrive_intact():
    tensors = [
        torch.arange(6.0).bfloat16(),
        torch.tensor(True),
        torch.zeros(0, 3),
        torch.arange(6).reshape(2, 3).T,
        torch.rand(300, 300),
        torch.tensor([1j]).conj(),
    ]
    (batch,) = take([0], 1, batch_size=1, workers=1, collate_fn=lambda _: tensors)
    for got, sent in zip(batch.micro_batches[0].data, tensors, strict=True):
        assert torch.equal(got, sent) and (got.dtype, got.stride()) == (sent.dtype, sent.stride())


@pytest.mark.parametrize(("persistent", "processes"), [(False, 6), (True, 2)])
def test_workers_last_an_epoch_unless_persistent_and_none_is_left(persistent, processes):
    data = Calls(lambda _: os.getpid())
    pids = set(flat(ids(take(data, 6, batch_size=4, workers=2, persistent=persistent))))
    assert len(pids) == processes and not any(map(psutil.pid_exists, pids))


def test_workers_see_a_change_made_between_epochs():
    data = [0, 0]
    feed = open_feed(data, Loading(2, workers=1), 0, ALONE)
    (first,) = feed.epoch(Cursor())
    data[:] = [1, 1]
    assert ids(feed.epoch(first.after)) == [[1, 1]]


def test_an_error_arrives_with_its_type_and_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        take(Calls(lambda index: 1 / index), 8, batch_size=1, workers=2)
    assert "1 / index" in caught.value.__notes__[0]


def test_a_dead_or_stuck_worker_is_an_error_and_not_a_hang():
    with pytest.raises(TrainingError, match="died with status -9"):
        take(Calls(lambda _: os.kill(os.getpid(), signal.SIGKILL)), 1, batch_size=1, workers=1)
    with pytest.raises(TrainingError, match="no batch in"):
        take(DataLoader(Calls(lambda _: time.sleep(600)), num_workers=1, timeout=0.05), 1)


def test_workers_stuck_in_native_code_die_with_a_killed_parent(tmp_path):
    def hang(_):
        (tmp_path / str(os.getpid())).touch()
        ctypes.PyDLL(None).sleep(600)  # Holds the GIL, so no thread of the worker can help.

    parent = Child(take, Calls(hang), 1, batch_size=1, workers=2)
    wait_until(lambda: len(os.listdir(tmp_path)) == 2)
    parent.kill()
    wait_until(lambda: all(gone(int(name)) for name in os.listdir(tmp_path)), 30)


def test_workers_go_on_when_the_whole_group_is_signalled():
    def job():
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        feed = open_feed(list(range(30)), Loading(1, workers=2), 0, ALONE)
        seen = []
        for batch in feed.epoch(Cursor()):
            os.killpg(0, numbers[batch.number % 3])
            seen += batch.indices
        assert len(seen) == 30

    assert Child(job).wait() == 0


def test_a_program_that_never_closes_its_feed_still_exits():
    def job():
        batches = open_feed(list(range(9)), Loading(1, workers=1), 0, ALONE).epoch(Cursor())
        next(batches)
        assert multiprocessing.active_children()
        util._exit_function()  # What the interpreter runs at exit, which a fork skips.

    assert Child(job).wait(60) == 0
