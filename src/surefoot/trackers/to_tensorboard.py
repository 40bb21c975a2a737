"""TensorBoard event files, with one event for each line of the log."""

import math
import os
import struct
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from surefoot.trackers.sink import Ending, Line, Order

# A record is its length and that length's checksum, the event, and the event's checksum.
_HEAD = struct.Struct("<QI")
_FOOT_BYTES = 4


class Writer:
    """Cuts the old files where they part from the log, and goes on in a new file.

    TensorBoard's own way, a marker that hides later steps, is honoured by only some of its
    readers. Keeping the events that still hold also keeps their times, which the log lacks.
    """

    def __init__(self, order: Order) -> None:
        self._folder = Path(order.options.get("path") or Path(order.home, "tensorboard"))
        self._folder.mkdir(parents=True, exist_ok=True)
        # Other writers' files, and other runs', may share the folder. They are never touched.
        self._suffix = f"surefoot-{order.run_id}"
        self._file: Path | None = None
        self._step = -1

    def resume(self, history: Iterable[list[Line]]) -> None:
        chunks = iter(history)
        self._file, self._step = None, -1
        waiting: list[Line] = []
        cut = False
        for path in sorted(self._folder.glob(f"events.out.tfevents.*.{self._suffix}")):
            sound_bytes = 0
            for end, event in () if cut else _events(path):
                if not event.HasField("summary"):
                    continue
                waiting = waiting or next(chunks, [])[::-1]
                if cut := not waiting or not _same(event, waiting[-1]):
                    break
                sound_bytes, self._step = end, waiting.pop().step
            if sound_bytes:
                os.truncate(path, sound_bytes)
            else:
                path.unlink()
        for lines in chain([waiting[::-1]] if waiting else [], chunks):
            self.write(lines)

    def write(self, lines: list[Line]) -> None:
        now = time.time()
        events = [Event(wall_time=now, step=line.step, summary=_summary(line)) for line in lines]
        if self._file is None:
            # Readers go through the files by name, and never back to an earlier one.
            self._file = self._folder / f"events.out.tfevents.{now:.6f}.{self._suffix}"
            # For a reader that is already running, and has seen the events that were cut.
            restart = SessionLog(status=SessionLog.START)
            events[:0] = [
                Event(wall_time=now, file_version="brain.Event:2"),
                Event(wall_time=now, step=self._step + 1, session_log=restart),
            ]
        with self._file.open("ab") as file:
            records = RecordWriter(file)
            for event in events:
                records.write(event.SerializeToString())

    def close(self, ending: Ending) -> None:
        """Every write is complete, so there is nothing to flush."""


def _summary(line: Line) -> Summary:
    summary = Summary()
    for key, value in line.values.items():
        tag = key.encode(errors="backslashreplace")
        summary.value.add(tag=tag, simple_value=math.nan if value is None else value)
    return summary


def _same(event: Event, line: Line) -> bool:
    # Bytes are compared, so that NaN equals NaN and values are rounded as they were when stored.
    stored = event.summary.SerializeToString()
    return event.step == line.step and stored == _summary(line).SerializeToString()


def _events(path: Path) -> Iterator[tuple[int, Event]]:
    """Each event with the offset of its end, up to the first that is torn."""
    size = path.stat().st_size
    with path.open("rb") as file:
        end = 0
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, _ = _HEAD.unpack(head)
            end += _HEAD.size + length + _FOOT_BYTES
            if end > size:
                return
            try:
                event = Event.FromString(file.read(length + _FOOT_BYTES)[:length])
            except DecodeError:
                return
            yield end, event
