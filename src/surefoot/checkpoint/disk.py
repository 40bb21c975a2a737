"""Checkpoints in the run folder: verifying, opening, saving and pruning them."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from surefoot.checkpoint import frozen, own
from surefoot.checkpoint.replicas import Check
from surefoot.checkpoint.retention import doomed
from surefoot.checkpoint.snapshot import Snapshot, take
from surefoot.checkpoint.writer import Saved, Saver
from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.folder.records import CheckpointRecord
from surefoot.group import Group
from surefoot.state.state import State
from surefoot.state.tensors import DTYPES, Stored, raw
from surefoot.state.tree import decode

log = logging.getLogger("surefoot")


class Tier(Protocol):
    """Every process makes the same calls, and gets the same answers and errors."""

    def steps(self) -> list[int]:
        """The steps that it holds, sound or not."""

    def verify(self, step: int) -> Manifest:
        """Check every byte of a checkpoint. Raises `Damage`."""

    def read(self, manifest: Manifest) -> AbstractContextManager[dict[str, Any]]:
        """This process's entries by name, with their tensors not yet read."""

    def set_aside(self, step: int, reason: str) -> None:
        """Take a checkpoint out of the run's history."""


@dataclass(frozen=True)
class Saving:
    """How a run saves to its folder."""

    keep: int = 3
    keep_every: int | None = None
    rollback_window: int | None = None
    """How many steps back a checkpoint must be kept, for the guard to return to."""
    background: bool = True
    frozen_by_reference: bool = False
    copy_later: tuple[str, ...] = ()
    """How the names start of tensors that only the update changes, such as an optimizer's state.
    Their copy can overlap the next forward pass."""
    replicated: tuple[str, ...] = ()
    """The entries that a strategy keeps the same on all processes. A difference is a fault."""


class FolderTier:
    """The run folder, which is the tier that outlives the job."""

    def __init__(self, folder: RunFolder, state: State, group: Group, saving: Saving) -> None:
        self._folder, self._state, self._group, self._saving = folder, state, group, saving
        self._frozen = frozen.Frozen(group.rank, reference=saving.frozen_by_reference)
        self.saver = Saver(folder, group, self._frozen, saving.copy_later)

    def steps(self) -> list[int]:
        return self._group.first(self._folder.steps)

    def verify(self, step: int) -> Manifest:
        manifest = self._group.first(lambda: self._folder.manifest(step))
        self._group.each(lambda: self._verify_share(manifest))
        return manifest

    def _verify_share(self, manifest: Manifest) -> None:
        folder, group = self._folder, self._group
        for file in manifest.files:
            if _writer(file) % group.size != group.rank:
                continue
            try:
                folder.verify(manifest, [file])
            except Damage as damage:
                if not file.startswith(frozen.PREFIX):
                    raise
                snapshot = take(self._state, group.rank, everything=True)
                if not frozen.repair(folder, manifest, file, snapshot):
                    raise
                log.warning("%s It was written again from the model in memory.", damage)
                folder.events.append(manifest.step, "damage", file=damage.file, repaired=True)

    def read(self, manifest: Manifest) -> AbstractContextManager[dict[str, Any]]:
        return open_entries(self._folder, manifest, saved_rank(self._folder, manifest, self._group))

    def go_on_from(self, manifest: Manifest) -> None:
        """Let later checkpoints share this one's frozen tensors."""
        self._frozen.inherit(manifest)
        self._folder.store.drop_copies()  # every process has loaded it by now

    def save(
        self,
        step: int,
        snapshot: Snapshot,
        record: CheckpointRecord,
        block: bool,
        check: Check | None = None,
    ) -> None:
        def committed(saved: Saved) -> None:
            self._folder.events.append(
                step,
                "checkpoint",
                bytes=saved.bytes,
                blocked_seconds=round(saved.blocked_seconds, 6),
                seconds=round(saved.seconds, 6),
            )
            self._prune(record.protected)

        block = block or not self._saving.background
        self.saver.save(step, snapshot, record, committed, block=block, check=check)

    def wait(self) -> None:
        self.saver.wait()

    def set_aside(self, step: int, reason: str) -> None:
        self._group.first(lambda: self._folder.set_aside(step, reason))

    def amend(self, step: int, **changes: Any) -> None:
        folder = self._folder
        self.wait()
        self._group.first(lambda: folder.amend(folder.manifest(step).with_record(**changes)))

    def prune(self, protected: Collection[int]) -> None:
        self._group.first(lambda: self._prune(protected))

    def _prune(self, protected: Collection[int]) -> None:
        steps = self._folder.steps()
        old = doomed(
            steps,
            keep=self._saving.keep,
            protected=protected,
            rollback_window=self._saving.rollback_window,
            best_at=self._best_at,
        )
        if old:
            self._folder.manifest(steps[-1])  # what replaces them must read back from the storage
        for step in old:
            self._folder.remove(step)

    def _best_at(self, step: int) -> set[int]:
        try:
            best = self._folder.manifest(step).record.best
        except Damage:
            return set()  # no rollback returns to it
        return best.steps if best else set()


def _writer(file: str) -> int:
    """The rank in a file's name. That process is the one whose memory can repair it."""
    digits = re.search(r"\d+", file)
    return int(digits[0]) if digits else 0


def process_count(manifest: Manifest) -> int:
    return 1 + len(manifest.state.get("processes", ()))


@contextmanager
def open_entries(folder: RunFolder, manifest: Manifest, rank: int = 0) -> Iterator[dict[str, Any]]:
    """One process's saved entries by name. Verify the checkpoint first: reading checks nothing."""
    if not isinstance(entries := manifest.state.get("entries", {}), dict):
        raise StorageError(f"Step {manifest.step} of {folder.location} does not list its entries.")
    trees, mine = dict(entries), own.NOTHING
    if rank > 0:
        trees.update(manifest.state["processes"][rank - 1])
        mine = own.Own.of(manifest, rank)
    with folder.reader(manifest) as reader:

        def find(name: str) -> Stored:
            name = mine.names.get(name, name)

            def fill(start: int, out: Tensor) -> None:
                reader.read(name, start, start + out.numel(), raw(out))

            record = manifest.tensors[name]
            by_hash = any(piece.file is None for piece in record.pieces)
            known = {(piece.start, piece.stop): piece.checksum for piece in record.pieces}
            dtype = DTYPES[record.dtype]
            return Stored(record.shape, dtype, None if by_hash else fill, checksums=known)

        yield {name: decode(tree, find) for name, tree in trees.items()}


def saved_rank(folder: RunFolder, manifest: Manifest, group: Group) -> int:
    """Whose entries a process takes: its own on the same process count, and else the first's."""
    count, processes = process_count(manifest), group.size
    if count == processes:
        return group.rank
    for rank in range(1, count):
        if name := own.Own.of(manifest, rank).trained:
            raise SurefootError(
                f"In step {manifest.step} of {folder.location}, {name} differs between the {count} "
                f"processes, so it cannot be shared out among {processes}. Resume on {count} "
                "processes. Only tensors that are DTensors, or the same everywhere, move to "
                "another number."
            )
    return 0
