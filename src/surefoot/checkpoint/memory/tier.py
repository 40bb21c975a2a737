"""Two copies for each process, of all that it holds, in memory that the supervisor owns."""

import contextlib
import json
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoint.memory.room import free_addresses, free_bytes
from surefoot.checkpoint.memory.slot import Copy, Slot
from surefoot.checkpoint.own import is_own
from surefoot.checkpoint.snapshot import Part, Snapshot
from surefoot.errors import Damage
from surefoot.folder.folder import RunFolder, stored_info
from surefoot.folder.logs import EventLog, MetricsLog
from surefoot.folder.manifest import Manifest
from surefoot.folder.records import CheckpointRecord
from surefoot.group import Group
from surefoot.state.digest import diff, digest
from surefoot.state.tensors import DTYPE_NAMES, DTYPES, Stored
from surefoot.state.tree import decode
from surefoot.supervision import Supervisor

log = logging.getLogger("surefoot")


class MemoryTier:
    """Every process makes the same calls.

    A step counts if every process holds it, or if the first holds all of it and can hand it to
    the others. That is how a new node, or another number of them, takes the state.
    """

    def __init__(
        self,
        folder: RunFolder,
        group: Group,
        supervisor: Supervisor,
        unproven: Collection[str] = (),
    ) -> None:
        """The `unproven` entries are meant to be the same on all processes, but may not be."""
        self.fits = True
        self._unproven = unproven
        self._folder, self._group, self._supervisor = folder, group, supervisor
        self._slots = [Slot(descriptor) for descriptor in supervisor.memory]
        """The next to be written comes first."""
        self._log_end = LogEnd(folder.metrics, folder.events, local=folder.local_path is not None)
        self._opened: Copy | None = None
        # A node that was away may come back with the same step from before a rollback.
        self._history = group.broadcast(os.urandom(8).hex())

    # Finding

    def steps(self) -> list[int]:
        return sorted(self._usable())

    def _mine(self) -> Iterator[tuple[Slot, Copy]]:
        for slot in self._slots:
            if (copy := slot.read()) and copy.header["folder"] == self._folder.store.root:
                yield slot, copy

    def _usable(self) -> dict[int, Copy | None]:
        """By step: this process's copy, or None if the first must hand over its own."""
        group = self._group
        copies = {(c.header["history"], c.header["step"]): c for _, c in self._mine()}
        place = [group.rank, group.size]
        held = group.gather([key for key, c in copies.items() if c.header["place"] == place])
        offered = group.first(
            lambda: {key: self._serves_all(c) for key, c in copies.items() if self._is_current(c)}
        )
        usable: dict[int, Copy | None] = {}
        for key, serves_all in offered.items():
            if all(key in keys for keys in held):
                usable[key[1]] = copies[key]
            elif serves_all:
                usable[key[1]] = None
        return usable

    def _is_current(self, copy: Copy) -> bool:
        info, header = stored_info(self._folder), copy.header
        if info is None or header["place"][0] != 0:
            return False
        return info.id == header["run"]["info"]["id"] and self._log_end.is_safe(header["log"])

    def _serves_all(self, copy: Copy) -> bool:
        header, counts = copy.header, Counter[str]()
        for names, _, _, count, _ in header["parts"]:
            counts.update(dict.fromkeys(names, count))
        whole = all(
            counts[name] == math.prod(shape) for name, (_, shape) in header["layouts"].items()
        )
        # As from the folder, another number of processes all take the first's own entries.
        size = header["place"][1]
        return (
            whole and header["alike"] and (size != self._group.size or len(header["trees"]) == size)
        )

    def verify(self, step: int) -> Manifest:
        copy = self._usable()[step]
        if copy is None:
            copy = self._from_first(step)
            trees, size = copy.header["trees"], copy.header["place"][1]
            trees = trees + [{}] * (size - len(trees))
        else:
            trees = self._group.gather(copy.header["trees"][0])
        self._opened, run = copy, self._group.broadcast(copy.header["run"])
        unbounded = CheckpointRecord.of(run).unbounded
        spoiled = next(Snapshot(parts=copy.parts()).non_finite(unbounded), None)
        for name in filter(None, self._group.gather(spoiled)):
            raise Damage(f"{name} is not finite in the copy of step {step} in memory.", "memory")
        return Manifest(step, {}, {}, {"entries": trees[0], "processes": trees[1:]}, run)

    def _from_first(self, step: int) -> Copy:
        group, copy = self._group, None
        if group.rank == 0:
            copy = next(
                c for _, c in self._mine() if c.header["step"] == step and self._is_current(c)
            )
        header, size = group.broadcast((copy.header, copy.data.numel()) if copy else ({}, 0))
        copy = copy or Copy(header, torch.empty(size, dtype=torch.uint8, device="cpu"))
        group.broadcast_into(copy.data)
        return copy

    # Restoring

    @contextmanager
    def read(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        assert self._opened is not None
        layouts, held = self._opened.header["layouts"], defaultdict(list)
        for part in self._opened.parts():
            for name in part.names:
                held[name].append(part)

        def find(name: str) -> Stored:
            dtype, shape = layouts[name]
            return Stored(tuple(shape), DTYPES[dtype], lambda at, out: _fill(held[name], at, out))

        trees, others = dict(manifest.state["entries"]), manifest.state["processes"]
        if self._group.rank > 0 and self._group.size == 1 + len(others):
            trees.update(others[self._group.rank - 1])
        yield {name: decode(tree, find) for name, tree in trees.items()}

    def go_on_from(self, step: int, *, restored_here: bool) -> int:
        """After any restore. Returns the step of the last save that the restored copy knew of."""
        copy, awaited = self._opened, 0
        if copy is not None and restored_here:
            self._group.first(lambda: self._log_end.restore(copy.header["log"]))
            awaited = copy.header["awaited"]
        self._log_end.forget()
        self._history = self._group.broadcast(os.urandom(8).hex())
        for slot, each in list(self._mine()):
            if each.header["step"] > step:  # also one that only some hold
                slot.clear()
            elif each.header["step"] == step:
                self._slots.sort(key=lambda other: other is slot)
        return awaited

    def set_aside(self, step: int, reason: str) -> None:
        for slot, copy in self._mine():
            if copy.header["step"] == step:
                slot.clear()

    # Copying

    def copy(
        self,
        step: int,
        snapshot: Snapshot,
        record: CheckpointRecord,
        *,
        committed: int,
        awaited: int,
    ) -> None:
        """`committed` is the folder's newest step, and `awaited` the one that it should have."""
        group, self._opened = self._group, None
        snapshot, trees, alike = self._with_the_others(snapshot)
        parts = snapshot.parts
        layouts = {name: (DTYPE_NAMES[each[0]], each[1]) for name, each in snapshot.layouts.items()}
        size = sum(part.data.nbytes for part in parts)
        if not self._has_room(size):
            return
        header = {
            "folder": self._folder.store.root,
            "history": self._history,
            "step": step,
            "place": [group.rank, group.size],
            "awaited": awaited,
            "alike": alike,
            "log": self._log_end.mark(committed) if group.rank == 0 else None,
            "run": record.as_json() if group.rank == 0 else None,
            "trees": trees,
            "layouts": layouts,
        }
        try:
            self._slots[0].write(header, parts)
        except OSError:  # a limit that could not be seen, such as `ulimit -f`
            self._do_without(size)
        else:
            self._slots.reverse()

    def _with_the_others(self, snapshot: Snapshot) -> tuple[Snapshot, list[dict[str, Any]], bool]:
        """On the first process, add what would be lost with another node.

        Also returns the trees by rank, and whether the rest is known to be the same on all.
        """
        group = self._group
        own = [part for part in snapshot.parts if any(map(is_own, part.names))]
        unproven = {
            p.key: p.data for p in snapshot.parts if p.names[0].partition("/")[0] in self._unproven
        }
        if self._supervisor.nodes == 1:
            return snapshot, [snapshot.trees], group.size == 1 or not unproven
        layouts = {name: layout for name, layout in snapshot.layouts.items() if is_own(name)}
        mine = Snapshot(snapshot.trees, list(map(_portable, own)), layouts)
        collected = group.collect((mine, digest(unproven))) or [(mine, {})]
        for theirs, _ in collected[1:]:
            snapshot.parts += theirs.parts
            snapshot.layouts |= theirs.layouts
        alike = not any(diff(collected[0][1], theirs) for _, theirs in collected)
        return snapshot, [theirs.trees for theirs, _ in collected], alike

    def _has_room(self, size: int) -> bool:
        growth = sum(max(0, size - slot.size) for slot in self._slots)
        # All ranks of this node grow at once, and a save to the folder takes one more copy.
        if self.fits and growth:
            room = min(free_bytes() / self._supervisor.local_ranks, free_addresses())
            if growth + size > room:
                self._do_without(size)
        return self.fits

    def _do_without(self, size: int) -> None:
        self.fits = False
        log.warning(
            "Two copies of this process's state (%.1f MB each) do not fit in memory, so a "
            "restart will go on from the run folder. To lose less then, lower save_every.",
            size / 1e6,
        )


def _portable(part: Part) -> Part:
    """Under its process's own names, and without the rest of the storage that it may view."""
    names = list(filter(is_own, part.names))
    return replace(part, names=names, data=part.data.to("cpu", copy=True))


def _fill(parts: list[Part], start: int, out: Tensor) -> None:
    flat, filled = out.detach().view(-1), 0
    for part in parts:
        low, high = max(start, part.start), min(start + flat.numel(), part.stop)
        if low < high:
            flat[low - start : high - start].copy_(part.within(low, high).data)
            filled += high - low
    assert filled == flat.numel(), "a process restores only the elements that it saved"


class LogEnd:
    """A local log outlives a kill. At a URL, the lines since the last commit go with the copy."""

    def __init__(self, log: MetricsLog, events: EventLog, *, local: bool) -> None:
        self._log, self._events, self._local = log, events, local
        self.forget()

    def mark(self, committed: int) -> dict[str, Any]:
        """What a copy must hold, given the step of the folder's newest checkpoint."""
        if self._local:
            return {"size": os.path.getsize(self._log.path)}
        lines, events = self._new_lines.since(committed), self._new_events.since(committed)
        return {"from": committed, "lines": lines, "events": events}

    def is_safe(self, mark: dict[str, Any]) -> bool:
        return not self._local or os.path.getsize(self._log.path) >= mark["size"]

    def restore(self, mark: dict[str, Any]) -> None:
        if not self._local:
            self._log.rewind(mark["from"] - 1)
            for values in map(json.loads, mark["lines"]):
                self._log.append(values.pop("step"), values)
            stored = list(self._events.read())
            for event in map(json.loads, mark["events"]):
                if event not in stored:
                    self._events.append(**event)

    def forget(self) -> None:
        """Call when the log is about to be cut."""
        self._new_lines, self._new_events = _Tail(self._log), _Tail(self._events)


class _Tail:
    """Follows a log, and reads each of its lines once."""

    def __init__(self, log: MetricsLog | EventLog) -> None:
        self._log, self._read = log, 0
        self._lines: list[tuple[int, str]] = []

    def since(self, step: int) -> list[str]:
        with open(self._log.path, "rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):  # or the saving thread is still writing it
                    self._read += len(line)
                    with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line
                        self._lines.append((int(json.loads(line)["step"]), line.decode()))
        self._lines = [each for each in self._lines if each[0] >= step]
        return [line for _, line in self._lines]
