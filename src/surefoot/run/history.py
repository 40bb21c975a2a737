"""A run's checkpoints and settings on disk. Every start, resume and rollback goes through here."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from surefoot.checkpoint.frozen import Frozen
from surefoot.checkpoint.loader import open_entries, process_count
from surefoot.checkpoint.saver import Saved, Saver
from surefoot.checkpoint.snapshot import Snapshot, take
from surefoot.checkpoint.state import Entry, State
from surefoot.checkpoint.tree import materialise
from surefoot.data import Cursor
from surefoot.errors import Damage, StorageError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.folder.retention import doomed
from surefoot.group import Group
from surefoot.run import record, recovery
from surefoot.run.best import Best
from surefoot.run.journal import Journal
from surefoot.run.options import Options
from surefoot.run.origin import Origin
from surefoot.run.settings import as_built, differences, refusal

log = logging.getLogger("surefoot")


class _Stream(Entry):
    """The part of the cursor that may hold tensors, and that differs between processes."""

    per_process = True
    value: Any = None

    def capture(self) -> Any:
        return self.value

    def restore(self, saved: Any) -> None:
        self.value = materialise(saved)


class History:
    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        entries: Mapping[str, Any],
        group: Group,
        journal: Journal,
    ) -> None:
        self._stream = _Stream()
        self.state = State({**entries, "_stream": self._stream})
        self.best = Best(options.goal, options.keep_best)
        self.info: dict[str, Any] = {}
        self.loaded: Manifest | None = None  # None in a run that this start began
        self.saved_step = 0
        self.untrained = True
        self.rollback_window: int | None = None
        self.lenders: list[Optimizer] = []  # those whose every update follows `saver.settle`
        self._folder, self._options, self._group, self._journal = folder, options, group, journal
        self._settings: dict[str, Any] = {}
        self._origin: Origin | None = None
        self._built_shapes = self.state.buffer_shapes()
        self._reshaped: set[str] = set()
        self.saver = Saver(
            folder,
            group,
            Frozen(group.rank, reference=options.frozen_by_reference),
            token=group.broadcast(os.urandom(6).hex()),
            background=options.background_save,
        )

    def open(self, settings: dict[str, Any]) -> None:
        """Claim the folder, and restore its newest sound checkpoint if it has one."""
        folder, group = self._folder, self._group
        group.each(lambda: take(self.state, group.rank).bytes)  # refuse what cannot be stored
        group.first(lambda: folder.claim(fresh=self._options.fresh))
        found = group.first(lambda: record.survey(folder))
        self.untrained = found.untrained
        self.info = (None if found.empty else found.info) or group.broadcast(record.new_info())
        self._describe(settings)
        if not found.empty:
            manifest, damaged = recovery.newest_sound(folder, self.state, group, found.steps)
            changes = self._changes(manifest)
            if changes and not self.untrained:
                raise refusal(folder.location, changes, manifest.step)
            if not changes or self.info.get("origin"):
                old = self.info.get("settings") or {}
                data = {"data": old["data"]} if "data" in old else {}
                self.info["settings"] = {**self._settings, **data}
                self._load(manifest, damaged, [])
                return
            self.info = group.broadcast(record.new_info())
            self._describe(settings)
        group.first(folder.reset)
        self.info["settings"] = self._settings
        self._exempt_non_finite()

    def _exempt_non_finite(self) -> None:
        names = self._group.gather(list(take(self.state, self._group.rank).non_finite()))
        self.saver.exempt = sorted({name for each in names for name in each})

    def _describe(self, settings: dict[str, Any]) -> None:
        names = sorted(name for name in self.state.entries if not name.startswith("_"))
        self._settings = {**as_built(self.state, self.info["id"]), "state": names, **settings}

    def _changes(self, manifest: Manifest) -> list[str]:
        old = {
            k: v for k, v in (self.info.get("settings") or self._settings).items() if k != "data"
        }
        changes = list(differences(old, self._settings))
        if not self.is_origin(manifest):
            with open_entries(self._folder, manifest, self._group) as saved:
                for name in self.state.entries:
                    if name in saved:
                        reshaped = manifest.run.get("reshaped", ())
                        changes += self.state.differences(name, saved[name], reshaped)
        return next(filter(None, self._group.gather(changes)), [])

    def is_origin(self, manifest: Manifest | None) -> bool:
        """Whether a checkpoint is the one that a branched or imported run starts from."""
        start = self.info.get("origin")
        return manifest is not None and start is not None and start["step"] == manifest.step

    def roll_back(self, at_most: int) -> None:
        """Restore the newest sound checkpoint up to a step, and set the later ones aside."""
        steps = self._group.first(self._folder.steps)
        earlier = [step for step in steps if step <= max(at_most, steps[0])]
        manifest, damaged = recovery.newest_sound(self._folder, self.state, self._group, earlier)
        self._load(manifest, damaged, steps[len(earlier) :])

    def _load(self, manifest: Manifest, damaged: dict[int, Damage], later: list[int]) -> None:
        recovery.check_references(self._folder, manifest, self.state, self._group)
        self._note_reshaped().update(manifest.run.get("reshaped", ()))

        def set_aside() -> None:
            for step in reversed(later):
                self._folder.set_aside(step, "rollback")
            for step, damage in damaged.items():
                self._folder.set_aside(step, "damaged")
                self._journal.event(step, "damage", file=damage.file)
                log.warning("%s Set aside; going on from step %d.", damage, manifest.step)

        def restore() -> None:
            self._stream.value = None
            with open_entries(self._folder, manifest, self._group) as saved:
                if process_count(manifest) != self._group.size:
                    saved.pop("_stream", None)
                if self.is_origin(manifest):
                    self._origin = self._origin or Origin(
                        self.state, self.info["origin"], self._settings, speaks=not self._group.rank
                    )
                    self._origin.restore(saved, self._reshaped)
                else:
                    self.state.restore(saved)

        self._group.each(restore)
        self._group.first(set_aside)
        self.loaded, self.saved_step = manifest, manifest.step
        self.saver.frozen.inherit(manifest)
        self.saver.exempt = manifest.run.get("unbounded", [])
        if self.is_origin(manifest):  # its tensors may have had other names, and some are new
            self._exempt_non_finite()
        self.best.load(None if self.is_origin(manifest) else manifest.run.get("best"))

    def _note_reshaped(self) -> set[str]:
        """The buffers that training has resized, made or dropped: that is no changed setting."""
        shapes = self.state.buffer_shapes()
        self._reshaped.update(name for name, _ in shapes.items() ^ self._built_shapes.items())
        return self._reshaped

    @property
    def loaded_cursor(self) -> Cursor:
        place = self.loaded.run.get("cursor") if self.loaded else None
        return Cursor(**(place or {}), stream=self._stream.value)

    def write_info(self) -> None:
        self._group.first(lambda: self._folder.write_info(self.info))

    def snapshot(self) -> Snapshot:
        self.saver.settle()  # asking a borrowed tensor for its address would move it
        return take(self.state, self._group.rank)

    def save(self, step: int, cursor: Cursor, fields: dict[str, Any], *, block: bool) -> None:
        self._stream.value = cursor.stream
        run = {
            **fields,
            "cursor": {"epoch": cursor.epoch, "batch": cursor.batch, "sample": cursor.sample},
            "best": self.best.as_json(),
            "unbounded": list(self.saver.exempt),
            "info": dict(self.info),
        }
        if self._note_reshaped():
            run["reshaped"] = sorted(self._reshaped)
        self.saver.lend(self.lenders)
        self.saver.save(step, self.snapshot(), run, self._tidier(self.best.steps), block=block)
        self.saved_step = step

    def _tidier(self, best: set[int]) -> Callable[[Saved], None]:
        def tidy(saved: Saved) -> None:
            self._journal.event(
                saved.step,
                "checkpoint",
                bytes=saved.bytes,
                blocked_seconds=round(saved.blocked_seconds, 6),
                seconds=round(saved.seconds, 6),
            )
            self.prune(best)

        return tidy

    def prune(self, best: set[int]) -> None:
        for step in doomed(
            self._folder.steps(),
            keep=self._options.keep,
            best=best,
            keep_every=self._options.keep_every,
            rollback_window=self.rollback_window,
        ):
            self._folder.remove(step)

    def amend(self, fields: dict[str, Any]) -> None:
        """Change what the newest checkpoint says about the run, but not the state in it."""

        def amend() -> None:
            manifest = self._folder.manifest(self.saved_step)
            self._folder.amend(replace(manifest, run={**manifest.run, **fields}))

        self.saver.wait()
        self._group.first(amend)

    def check_room(self) -> None:
        """Say now, not at the first save, that the disk is too small."""
        needed = sum(self._group.gather(_expected_bytes(self.state, self._group.rank)))

        def check() -> None:
            free = self._folder.free_bytes()
            if free is None:
                return
            more = self._options.keep + 1 - len([step for step in self._folder.steps() if step])
            sizes = (
                f"{free / 1e6:,.1f} MB free, and a checkpoint takes about {needed / 1e6:,.1f} MB"
            )
            if free < needed:
                raise StorageError(
                    f"There is no room for a checkpoint: the disk of {self._folder.location} has "
                    f"{sizes}. Free some space, or choose a folder on another disk."
                )
            if free < needed * more:
                log.warning("The disk may fill up: it has %s. Free some, or lower keep.", sizes)

        self._group.first(check)


def _expected_bytes(state: State, rank: int) -> int:
    """The changing part of a checkpoint, once optimizers have made their state."""
    snapshot: Snapshot = take(state, rank)
    total = sum(part.data.nbytes for part in snapshot.parts if not part.frozen)
    for _, optimizer in state.find(Optimizer):
        for group in optimizer.param_groups if rank == 0 and not optimizer.state else ():
            moments = 2 if "betas" in group else int(bool(group.get("momentum")))
            sizes = (p.numel() * p.element_size() for p in group["params"] if p.requires_grad)
            total += moments * sum(sizes)
    return total
