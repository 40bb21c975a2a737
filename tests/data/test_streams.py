"""Data without a length."""

import pytest
import torch
from support.feeds import (
    ALONE,
    Resumable,
    Stream,
    assert_resumes,
    contents,
    flat,
    ids,
    on_processes,
    take,
    walk,
)
from torch.utils.data import DataLoader

from surefoot.data import Cursor, Loading, in_order, open_feed
from surefoot.errors import SurefootError


class StaysAtItsEnd(Resumable):
    def finish(self):
        pass


class ResumesOnce(Resumable):
    """Starts from the top, unless a state has just been loaded."""

    loaded_position = 0

    def __iter__(self):
        self.position, self.loaded_position = self.loaded_position, 0
        return super().__iter__()

    def finish(self):
        pass

    def load_state_dict(self, state):
        self.loaded_position = state["position"]


class StateInIterator(Stream):
    class Iterator:
        def __init__(self, stream):
            self.stream, self.left = stream, list(stream.mine())

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.stream.sample(self.left.pop(0))

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def __iter__(self):
        return self.Iterator(self)


class CountsEpochs(Resumable):
    def finish(self):
        self.position, self.first = 0, self.first + 100

    def state_dict(self):
        return {"position": self.position, "first": self.first}

    def load_state_dict(self, state):
        vars(self).update(state)


class NotADataset:
    """Its own iterator, which `iter` starts over."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        self.left = list(range(self.size))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return torch.tensor(self.left.pop(0))


STATEFUL = [Resumable, StaysAtItsEnd, ResumesOnce, StateInIterator]


@pytest.mark.parametrize("size", [6, 7])
@pytest.mark.parametrize("kind", [Stream, NotADataset, *STATEFUL])
def test_every_epoch_is_whole_and_any_cursor_resumes_or_rolls_back(kind, size):
    straight = assert_resumes(lambda: kind(size), 9, batch_size=3, micro_batch_size=2)
    for epoch in range(3):
        assert flat(ids(b for b in straight if b.epoch == epoch)) == list(range(size))

    feed = open_feed(kind(size), Loading(batch_size=3, micro_batch_size=2), 0, ALONE)
    for done in (4, 0, 3, 1):
        cursor = straight[done - 1].after if done else Cursor()
        assert contents(walk(feed, cursor, 4)) == contents(straight[done : done + 4])


@pytest.mark.parametrize("kind", STATEFUL)
def test_an_epoch_that_is_longer_than_the_last_is_whole(kind):
    class Growing(kind):
        def set_epoch(self, epoch):
            self.size = 2 + 2 * epoch

    batches = assert_resumes(lambda: Growing(2), 6, batch_size=2)
    assert flat(ids(batches)) == [0, 1, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5]


def test_a_stream_that_counts_its_epochs_goes_on_counting():
    batches = assert_resumes(lambda: CountsEpochs(3), 6, batch_size=2)
    assert ids(batches) == [[0, 1], [2], [100, 101], [102], [200, 201], [202]]


@pytest.mark.parametrize("kind", [Stream, *STATEFUL])
def test_state_is_used_if_there_is_one_and_replay_is_announced(kind, caplog):
    cursor = take(kind(20), 3, batch_size=2)[-1].after
    stream = kind(20)
    take(stream, 1, cursor, batch_size=2)
    assert min(stream.loaded) == (0 if kind is Stream else 6)
    assert ("first 3 batches" in caplog.text) == (kind is Stream)


@pytest.mark.parametrize("kind", [Stream, Resumable, CountsEpochs])
def test_workers_make_no_difference_to_a_bare_stream(kind):
    straight = take(kind(7), 7, batch_size=3)
    assert contents(take(kind(7), 7, batch_size=3, workers=2)) == contents(straight)
    resumed = take(kind(7), 6, straight[0].after, batch_size=3, workers=2, persistent=True)
    assert contents(resumed) == contents(straight[1:])


@pytest.mark.parametrize("kind", [Stream, ResumesOnce])
def test_a_loaders_workers_take_turns_as_they_do_in_torch(kind):
    def make():
        return DataLoader(kind(9), batch_size=2, num_workers=2, persistent_workers=True)

    batches = assert_resumes(make, 11, points=[1, 4, 5])
    assert ids(batches[:10]) == [[0, 2], [1, 3], [4, 6], [5, 7], [8]] * 2


def test_another_number_of_workers_falls_back_on_replay(caplog):
    cursor = take(DataLoader(Resumable(8), batch_size=2, num_workers=2), 2)[-1].after
    feed = open_feed(DataLoader(Resumable(8), batch_size=2), Loading(), 0, ALONE)
    assert "number of its workers" in feed.seek(cursor).message
    assert ids(feed.epoch(cursor)) == [[4, 5], [6, 7]]
    assert "again" in caplog.text


def test_drop_last_and_ready_made_batches():
    batches = take(Stream(7), 3, batch_size=3, drop_last=True)
    assert ids(batches) == [[0, 1, 2], [3, 4, 5], [0, 1, 2]] and batches[1].last

    class Batches(Stream):
        def sample(self, index):
            return {"x": torch.zeros(index + 1, 2)}

    batches = assert_resumes(lambda: DataLoader(Batches(3), batch_size=None), 4)
    assert [batch.samples for batch in batches] == [1, 2, 3, 1]


def test_a_cursor_of_batches_alone_rolls_into_later_epochs():
    straight = take(Stream(5), 8, batch_size=2)
    for done in (2, 3, 7):
        resumed = take(Stream(5), 1, Cursor(0, done, None), batch_size=2)
        assert contents(resumed) == contents(straight[done : done + 1])


def test_a_generator_serves_one_epoch_and_then_says_why_not():
    assert_resumes(lambda: (torch.tensor(i) for i in range(6)), 3, batch_size=2, workers=1)
    with pytest.raises(SurefootError, match="only once"):
        take((i for i in range(6)), 4, batch_size=2)


def test_an_empty_stream_is_an_error_and_not_an_endless_loop():
    with pytest.raises(SurefootError, match="stream is empty"):
        take(Stream(0), 1, batch_size=2)
    with pytest.raises(SurefootError, match="no full batch of 2"):
        take(Stream(1), 1, batch_size=2, drop_last=True)


def test_a_stateful_stream_can_be_evaluated_twice():
    stream = StaysAtItsEnd(3)
    for _ in range(2):
        assert ids(in_order(stream, Loading(batch_size=2), 0, ALONE)) == [[0, 1], [2]]


def test_uneven_streams_on_two_processes(tmp_path):
    def work(group):
        def make():
            return Resumable(4 + 2 * group.rank, first=10 * group.rank)

        def evaluated(stream):
            batches = list(in_order(stream, Loading(batch_size=4), 0, group))
            assert all(len(batch.micro_batches[0].data) for batch in batches)
            return ids(batches)

        result = {
            "trained": ids(assert_resumes(make, 4, group=group, batch_size=4)),
            "evaluated": evaluated(make()),
            "one empty": evaluated(Stream(3 * group.rank)),
        }
        return result

    first, second = on_processes(2, tmp_path, work)
    assert first["trained"] == [[0, 1], [2, 3]] * 2
    assert second["trained"] == [[10, 11], [12, 13]] * 2
    assert first["evaluated"] == [[0, 1], [2, 3], []]
    assert second["evaluated"] == [[10, 11], [12, 13], [14, 15]]
    assert (first["one empty"], second["one empty"]) == ([[], []], [[0, 1], [2]])
