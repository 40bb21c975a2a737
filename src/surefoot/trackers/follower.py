"""A tracker's process: reads metrics.jsonl as it grows, and hands the lines to one tool."""

import json
import os
import select
import signal
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from typing import cast

from surefoot.lifetime import die_with_parent
from surefoot.trackers.sink import FAILURE, PROGRESS, REWIND, Ending, Line, Order, Sink

_POLL_SECONDS = 1.0
_CHUNK_BYTES = 1 << 16


class Rewound(Exception):
    """The log was cut, so what was just read may mix two histories."""


class Follower:
    """Follows the log at `path`, taking the training process's messages from `inbox`."""

    def __init__(self, path: str, inbox: int) -> None:
        self._path = path
        self._inbox = inbox
        self._offset = 0
        self._ending: Ending | None = None
        os.set_blocking(inbox, False)

    def feed(self, sink: Sink) -> None:
        """Keep `sink` up to date until the run has ended and the log is used up."""
        while True:
            try:
                self._offset = 0
                sink.resume(self._chunks())
                while True:
                    # Read once more after the ending arrives: lines may have come just before it.
                    ending = self._ending
                    for lines in self._chunks():
                        sink.write(lines)
                    if ending is not None:
                        return sink.close(ending)
                    if self._ending is None:
                        select.select([self._inbox], [], [], _POLL_SECONDS)
            except Rewound:
                continue

    def _chunks(self) -> Iterator[list[Line]]:
        """The whole lines from the offset up to the end of the file."""
        while True:
            raw = self._read()
            # A rewind is announced before the cut log grows again. So look after reading: with
            # no announcement yet, these bytes belong with those that came before them.
            self._take_messages()
            whole = [line for line in raw if line.endswith(b"\n")]
            self._offset += sum(map(len, whole))
            if lines := [line for line in map(_parse, whole) if line is not None]:
                yield lines
            if sum(map(len, whole)) < _CHUNK_BYTES // 2:
                return
            print(f"\n{PROGRESS}", flush=True)

    def _read(self) -> list[bytes]:
        # Opened each time, as the file may not exist yet and may be replaced.
        try:
            with open(self._path, "rb") as file:
                file.seek(self._offset)
                return file.readlines(_CHUNK_BYTES)
        except FileNotFoundError:
            return []

    def _take_messages(self) -> None:
        try:
            messages = os.read(self._inbox, 1 << 20).decode().split()
        except BlockingIOError:
            return
        if not messages:
            raise EOFError("the training process has gone")
        if messages[-1] != REWIND:
            self._ending = cast(Ending, messages[-1])
        if REWIND in messages:
            raise Rewound


def _parse(raw: bytes) -> Line | None:
    try:
        record = json.loads(raw)
    except ValueError:
        return None
    if not isinstance(record, dict) or not isinstance(step := record.pop("step", None), int):
        return None
    numbers = {k: v for k, v in record.items() if v is None or isinstance(v, int | float)}
    return Line(step, numbers)


def open_sink(order: Order) -> Sink:
    """Import the one tool that `order` names, and connect to it."""
    return import_module(f"{__package__}.to_{order.tracker}").Writer(order)


def main(order_descriptor: int, parent: int) -> None:
    """Follow one run. Being killed is safe at any point: the next follower fills the gap."""
    # An orphan would still be writing when the next start begins. End of input does not tell:
    # loader workers hold the pipe too, and the main thread may be stuck in the tool.
    die_with_parent(parent, group=True)
    try:
        with open(order_descriptor, "rb") as file:
            order = Order(**json.load(file))
        Follower(order.metrics, sys.stdin.fileno()).feed(open_sink(order))
    except Exception as error:
        traceback.print_exc()
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        print(f"\n{FAILURE}{reason}", flush=True)
        os.killpg(os.getpid(), signal.SIGKILL)  # with the helpers that the tool started


if __name__ == "__main__":
    # A scheduler signals every process of the job. Stay until the run has saved and says to end.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    main(int(sys.argv[1]), int(sys.argv[2]))
