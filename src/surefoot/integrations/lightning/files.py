"""The callbacks whose state is paths and times: ModelCheckpoint and Timer.

A ModelCheckpoint goes on as in an unbroken run: in one folder, and with the same names.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import fsspec

from surefoot.integrations.hooks import Hooks

_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def has_notes(callback: Any, package: Any) -> bool:
    return isinstance(callback, package.callbacks.ModelCheckpoint | package.callbacks.Timer)


class CheckpointFiles:
    def __init__(self, trainer: Any, package: Any, hooks: Hooks) -> None:
        self._trainer = trainer
        self._callbacks = {c.state_key: c for c in trainer.callbacks if has_notes(c, package)}
        self._writers = {
            key: callback
            for key, callback in self._callbacks.items()
            if isinstance(callback, package.callbacks.ModelCheckpoint)
        }
        self._stale: dict[str, set[str]] = {key: set() for key in self._writers}
        """The files that a killed start wrote after its last save."""
        for key, callback in self._writers.items():
            hooks.require(callback, *_UNSAVED)
            hooks.around(callback, "file_exists", partial(self._is_taken, key))
            hooks.around(callback, "_save_checkpoint", partial(self._save, key))

    def read(self) -> dict[str, Any]:
        saved = {key: {"state": each.state_dict()} for key, each in self._callbacks.items()}
        for key, callback in self._writers.items():
            saved[key]["unsaved"] = {name: getattr(callback, name) for name in _UNSAVED}
            saved[key]["files"] = sorted(self._files(callback) - self._stale[key])
        return saved

    def write(self, saved: dict[str, Any]) -> None:
        for key, callback in self._callbacks.items():
            if key not in saved:
                continue
            if key in self._writers:
                if self._is_earlier_version(saved[key]["state"]["dirpath"], callback.dirpath):
                    callback.dirpath = saved[key]["state"]["dirpath"]
                if callback.dirpath == saved[key]["state"]["dirpath"]:
                    vars(callback).update(saved[key]["unsaved"])
                    self._stale[key] = self._files(callback) - set(saved[key]["files"])
            callback.load_state_dict(saved[key]["state"])

    def _is_earlier_version(self, before: str, now: str) -> bool:
        """By default the folder is inside the logger's, which has a new version on each start."""
        versions, version = os.path.split(os.path.dirname(now))
        current = str(self._trainer.logger.version) if self._trainer.logger else None
        beside = versions == os.path.dirname(os.path.dirname(before))
        return self._trainer.strategy.broadcast(
            beside and version in (current, f"version_{current}")
        )

    def _files(self, callback: Any) -> set[str]:
        if not self._trainer.is_global_zero:  # it alone decides whether a name is taken
            return set()
        filesystem, folder = fsspec.url_to_fs(os.fspath(callback.dirpath))
        return {os.path.basename(path) for path in filesystem.find(folder, maxdepth=1)}

    def _is_taken(self, key: str, exists: Callable[..., bool], path: str, trainer: Any) -> bool:
        """The step that wrote a stale file is done again, and must not pick a name with "-v1"."""
        stale = trainer.strategy.broadcast(os.path.basename(path) in self._stale[key])
        return exists(path, trainer) and not stale

    def _save(self, key: str, save: Callable[..., None], trainer: Any, path: str) -> None:
        save(trainer, path)
        self._stale[key].discard(os.path.basename(path))
