"""Saving: copy the state, then check, hash, write and commit it while training goes on."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer

from surefoot.checkpoint.buffers import Buffers
from surefoot.checkpoint.frozen import Frozen
from surefoot.checkpoint.snapshot import Part, Snapshot
from surefoot.checkpoint.tensors import DTYPE_NAMES
from surefoot.errors import StorageError, SurefootError, TrainingError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import FileRecord, Manifest, Piece, TensorRecord
from surefoot.folder.staging import Staging
from surefoot.group import Group
from surefoot.group.watch import SAVING_THREAD


class NonFinite(TrainingError):
    """The state held a NaN or an infinity, and was not saved."""

    def __init__(self, step: int, tensor: str) -> None:
        super().__init__(step, tensor)
        self.step, self.tensor = step, tensor

    def __str__(self) -> str:
        return f"{self.tensor} is not finite at step {self.step}."


@dataclass
class Saved:
    """What a finished save cost."""

    step: int
    bytes: int
    blocked_seconds: float
    seconds: float


@dataclass
class _Report:
    """What one process wrote."""

    trees: dict[str, Any]
    files: dict[str, FileRecord]
    tensors: dict[str, TensorRecord]


class Saver:
    """One save at a time. Every process makes the same calls."""

    def __init__(
        self, folder: RunFolder, group: Group, frozen: Frozen, *, token: str, background: bool
    ) -> None:
        self.frozen = frozen
        self.exempt: Collection[str] = ()  # tensors that may be non-finite
        # Tensors whose names start so change only after `settle`, so their copy need not block.
        self.steady: tuple[str, ...] = ()
        self.last: Saved | None = None
        self.failure: BaseException | None = None
        self._folder = folder
        self._group = group.side_channel()
        self._token = token
        self._count = 0
        self._background = background
        self._buffers = Buffers()
        self._settling_seconds = 0.0
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def unsettled(self) -> bool:
        return self._buffers.unsettled

    def lend(self, optimizers: Iterable[Optimizer]) -> None:
        """Before a snapshot: its save may borrow the state of these, until `settle`."""
        self.settle()
        self._buffers.loans.allow(optimizers)

    def save(
        self,
        step: int,
        snapshot: Snapshot,
        run: dict[str, Any],
        then: Callable[[Saved], None],
        *,
        block: bool = False,
    ) -> None:
        """Start a save. The first process calls `then` once it is committed.

        A blocking save writes straight from the live tensors, and takes no extra memory.
        """
        began = time.perf_counter()
        self.wait()
        block = block or not self._background
        shared = self.frozen.select(snapshot)
        keys = {part.key for part in shared}
        changing = replace(snapshot, parts=[p for p in snapshot.parts if p.key not in keys])
        if not block:
            self._buffers.hold(changing if self.frozen.on_disk else snapshot, self.steady)
        blocked, self._settling_seconds = time.perf_counter() - began, 0.0

        def work() -> None:
            try:
                size = self._commit(step, changing, shared, run)
                seconds = time.perf_counter() - began
                waited = seconds if block else blocked + self._settling_seconds
                saved = self.last = Saved(step, size, waited, seconds)
                # No process goes on to read the folder until the first has tidied it.
                self._group.first(lambda: then(saved))
            except Exception as error:
                self.failure = error

        if block:
            work()
            self.wait()
        else:
            # A daemon: a save that is cut short leaves only litter, and Ctrl-C must not wait.
            self._thread = threading.Thread(target=work, name=SAVING_THREAD, daemon=True)
            self._thread.start()

    def settle(self) -> float:
        """Call before an update. Returns the seconds that it waited for the last save's copy."""
        if not self._buffers.unsettled:
            return 0.0
        began = time.perf_counter()
        self._buffers.settle()
        self._settling_seconds = time.perf_counter() - began
        return self._settling_seconds

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error if it failed."""
        self.settle()
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def _commit(self, step: int, changing: Snapshot, shared: list[Part], run: Any) -> int:
        self._buffers.wait()
        self._group.each(lambda: self._check(step, changing))
        self._count += 1
        staging = self._folder.stage(step, f"{self._token}{self._count}")
        try:
            reports = self._group.each(lambda: self._write(staging, changing, shared))
            manifest = _merge(step, reports, run)
            self._group.first(lambda: staging.commit(manifest))
        except SurefootError:
            if self._group.rank == 0:
                with contextlib.suppress(StorageError):  # the first error is the one to tell
                    staging.abort()
            raise
        self.frozen.committed(step, manifest.files)
        return sum(record.size for record in manifest.files.values())

    def _check(self, step: int, snapshot: Snapshot) -> None:
        for name in snapshot.non_finite(self.exempt):
            raise NonFinite(step, name)

    def _write(self, staging: Staging, changing: Snapshot, shared: list[Part]) -> _Report:
        files, placed = self.frozen.store(staging, shared)
        if changing.parts:
            file = f"state-{self._group.rank:05d}.safetensors"
            files[file], hashes = staging.write(file, [part.blob() for part in changing.parts])
            placed += [
                (part, Piece(file, part.key, part.start, part.stop, hashes[part.key]))
                for part in changing.parts
            ]
        pieces: dict[str, list[Piece]] = {name: [] for name in changing.layouts}
        for part, piece in placed:
            for name in part.names:
                pieces[name].append(piece)
        tensors = {
            name: TensorRecord(DTYPE_NAMES[dtype], shape, tuple(pieces[name]))
            for name, (dtype, shape) in changing.layouts.items()
        }
        return _Report(changing.trees, files, tensors)


def _merge(step: int, reports: list[_Report], run: dict[str, Any]) -> Manifest:
    files: dict[str, FileRecord] = {}
    tensors: dict[str, TensorRecord] = {}
    for report in reports:
        files.update(report.files)
        for name, record in report.tensors.items():
            if name in tensors:
                pieces = sorted(tensors[name].pieces + record.pieces, key=lambda p: p.start)
                record = replace(record, pieces=tuple(pieces))
            tensors[name] = record
    state = {"entries": reports[0].trees, "processes": [report.trees for report in reports[1:]]}
    return Manifest(step, files, tensors, state, run)
