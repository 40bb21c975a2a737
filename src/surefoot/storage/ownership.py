"""Whose folder this is, and how an old run makes way for a new one."""

import logging

from surefoot.errors import StorageError, SurefootError
from surefoot.storage import layout
from surefoot.storage.content import Invalid, parse_json
from surefoot.storage.store import MISSING, Store

log = logging.getLogger("surefoot")

_MOVING = f"{layout.PREVIOUS}/.moving"
_RETURNING = f"{layout.PREVIOUS}/.returning"
# What a shell or a scheduler may put in a new folder before the job starts.
_JOB_OUTPUT = (".log", ".out", ".err")
_HYDRA_FILES = ("config.yaml", "hydra.yaml", "overrides.yaml", "multirun.yaml")


def holds_run(store: Store, names: list[str]) -> bool:
    """Whether a folder with these entries is a run's, however damaged."""
    if layout.INFO in names:
        try:
            info = parse_json(store.read(layout.INFO))
        except (Invalid, *MISSING):
            info = None
        if isinstance(info, dict) and "format" in info and info.keys() & {"checksum", "settings"}:
            return True
    return (
        layout.LOCK in names
        or layout.LEASE in names
        or (layout.ASIDE in names and any(map(layout.parse_aside, store.names(layout.ASIDE))))
        or (layout.PREVIOUS in names and bool(_notes(store)))
        or (
            layout.CHECKPOINTS in names
            and any(layout.MANIFEST in store.names(layout.step_path(s)) for s in store.steps())
        )
    )


def require_vacant(store: Store, names: list[str]) -> None:
    """Refuse a folder that holds anything that could be someone's work."""
    if store.local_path:
        existing = next(p for p in (store.local_path, *store.local_path.parents) if p.exists())
        if not existing.is_dir():
            raise SurefootError(f"{existing} is a file, not a folder. Choose another run folder.")
    foreign = [name for name in names if not _is_harmless(store, name)]
    if foreign:
        listed = ", ".join(foreign[:3]) + (", ..." if len(foreign) > 3 else "")
        raise SurefootError(
            f"{store.root} is not a surefoot run folder, and is not empty (it holds {listed}). "
            "Choose a new or empty folder."
        )


def replaced(location: str) -> StorageError:
    return StorageError(
        f"{location} was moved, deleted or replaced while this job ran, so the job stops and "
        "saves nothing more there. If the run was moved, give its new place to resume it."
    )


def _is_harmless(store: Store, name: str) -> bool:
    if name == layout.CHECKPOINTS:
        return not store.sizes("").get(name) and all(n[0] == "." for n in store.names(name))
    if name == layout.PREVIOUS:
        return all(n.startswith("run-") for n in store.names(name) or [""])
    if name in _HYDRA_FILES:  # config.yaml alone may be anyone's
        return name == "multirun.yaml" or "hydra.yaml" in store.names()
    return name.startswith(".") or name.endswith(_JOB_OUTPUT) or name == "lost+found"


def start_over(store: Store) -> None:
    """Move the old run to previous/run-N. The note lets the next start finish after a kill."""
    if _movable(store):
        taken = store.names(layout.PREVIOUS)
        number = next(n for n in range(1, len(taken) + 2) if f"run-{n}" not in taken)
        store.put(_MOVING, f"run-{number}".encode())
        finish_moving(store)


def previous_runs(store: Store) -> list[str]:
    """Their paths in the folder, the latest first."""
    names = [name for name in store.names(layout.PREVIOUS) if name.startswith("run-")]
    return [f"{layout.PREVIOUS}/{n}" for n in sorted(names, key=lambda n: (len(n), n))][::-1]


def bring_back(store: Store, path: str) -> None:
    """Undo `start_over` for one of the `previous_runs`. The folder must hold no other run."""
    store.put(_RETURNING, path.rpartition("/")[2].encode())
    finish_moving(store)


def finish_moving(store: Store) -> None:
    for note in _notes(store):
        name = store.read(note).decode(errors="replace")
        other = f"{layout.PREVIOUS}/{name if layout.is_plain_name(name) else 'run-0'}"
        if note == _MOVING:
            for entry in _movable(store):
                store.move(entry, f"{other}/{entry}")
            log.warning("The old run is now in %s.", store.path(other))
        else:
            for entry in store.names(other):
                store.move(f"{other}/{entry}", entry)
            store.delete(other)
        store.delete(note)


def _notes(store: Store) -> list[str]:
    present = {f"{layout.PREVIOUS}/{name}" for name in store.names(layout.PREVIOUS)}
    return [note for note in (_MOVING, _RETURNING) if note in present]


def _movable(store: Store) -> list[str]:
    return [n for n in store.names() if n != layout.PREVIOUS and not _is_harmless(store, n)]
