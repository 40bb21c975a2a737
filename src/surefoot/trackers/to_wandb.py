"""One Weights & Biases run for the whole life of a run folder, under the run's own id."""

import math
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from surefoot.trackers.sink import NOTICE, Ending, Line, Order

_MOST_HELD = 200

# An offline run's file is a LevelDB log behind a 7-byte header.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_FRAGMENT = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


class Writer:
    """W&B takes one row for each step, in order and for good, so a row waits until it is sure."""

    def __init__(self, order: Order) -> None:
        options = order.options
        home = Path(options.get("path") or order.home)
        home.mkdir(parents=True, exist_ok=True)
        # Offline, every start writes a file of its own, and only those files know what is logged.
        files = home.glob(f"wandb/offline-run-*/run-{order.run_id}.wandb")
        logged = max((step for file in files for step in _steps(file)), default=-1)
        self._run: Any = wandb.init(
            id=order.run_id,
            resume="allow",
            dir=home,
            name=options.get("run_name", order.run_name),
            config=order.settings,
            allow_val_change=True,
            **{key: options.get(key) for key in ("project", "entity", "group", "mode")},
            # The console, code and command line would be this process's, not the run's.
            settings=wandb.Settings(console="off", save_code=False, x_disable_meta=True),
        )
        # Online, the server knows. Earlier offline files count for nothing until they are synced.
        self._next = logged + 1 if self._run.offline else self._run.step
        self._held: dict[int, dict[str, float | None]] = {}
        self._logs_loss = False
        where = f"offline, in {home / 'wandb'}" if self._run.offline else self._run.url
        print(f"{NOTICE}{where}", flush=True)

    def resume(self, history: Iterable[list[Line]]) -> None:
        self._held.clear()
        for lines in history:
            self.write(lines)

    def write(self, lines: list[Line]) -> None:
        for step, values in lines:
            self._logs_loss = self._logs_loss or "loss" in values
            if step < self._next:
                continue
            # A step's row is whole once a later step comes. But while steps have no finite loss
            # a rollback may follow, and its rows should be the ones that W&B gets.
            doubtful = self._logs_loss and values.get("loss") is None
            if step not in self._held and (not doubtful or len(self._held) >= _MOST_HELD):
                self._flush()
            self._held.setdefault(step, {}).update(values)

    def close(self, ending: Ending) -> None:
        self._flush()
        self._run.finish(exit_code=int(ending == "failed"))

    def _flush(self) -> None:
        for step, values in self._held.items():
            row = {key: math.nan if value is None else value for key, value in values.items()}
            self._run.log(row, step=step, commit=True)
            self._next = step + 1
        self._held.clear()


def _steps(path: Path) -> Iterator[int]:
    """The steps in an offline run's file. The wandb package has no reader to call for this."""
    record = b""
    for kind, data in _fragments(path):
        record += data
        if kind in (_WHOLE, _LAST):
            parsed, record = Record.FromString(record), b""
            if parsed.HasField("history"):
                yield parsed.history.step.num


def _fragments(path: Path) -> Iterator[tuple[int, bytes]]:
    """The pieces of records in a file, up to the first that is torn."""
    with path.open("rb") as file:
        at = _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while at + _FRAGMENT.size <= len(block):
                checksum, length, kind = _FRAGMENT.unpack_from(block, at)
                at += _FRAGMENT.size + length
                data = block[at - length : at]
                if zlib.crc32(bytes([kind]) + data) != checksum:
                    return
                yield kind, data
            at = 0
