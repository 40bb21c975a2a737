"""checks.json: what the step after each of the newest checkpoints gave, for a resume to compare.

A lost record costs a check and nothing else. So the file is never synced, and no failure to write
or read it stops a run.
"""

import contextlib
import os
from collections.abc import Callable
from threading import Thread

from surefoot.errors import StorageError
from surefoot.folder import document
from surefoot.folder.records import StepRecord
from surefoot.storage import disk
from surefoot.storage.content import Invalid
from surefoot.storage.layout import CHECKS, TEMPORARY
from surefoot.storage.local import write_all
from surefoot.storage.store import Store, explained

# The newest checkpoint may not be committed yet, and the one before it may turn out damaged.
_KEPT = 3


class StepRecords:
    """Each is filed under the token of its checkpoint, as one step can be saved more than once."""

    def __init__(self, store: Store, require_own: Callable[[], None]) -> None:
        self._store, self._require_own = store, require_own
        self._records: dict[str, StepRecord] = {}
        self._upload: Thread | None = None

    def load(self, token: str) -> StepRecord | None:
        """The record of one checkpoint. It stays in the file beside those that are added."""
        self._records = {}
        with contextlib.suppress(OSError, Invalid, StorageError):
            records = document.load(self._store.read(CHECKS), CHECKS).get("records")
            if isinstance(records, dict):
                self._records = {key: StepRecord.of(each) for key, each in records.items()}
        if token in self._records:
            self._records[token] = self._records.pop(token)
        return self._records.get(token)

    def add(self, token: str, record: StepRecord) -> None:
        self._records = dict([*self._records.items(), (token, record)][-_KEPT:])
        content = {key: each.as_json() for key, each in self._records.items()}
        data = document.dump({"records": content}, CHECKS)
        if self._store.local_path:
            self._write(data)
        else:  # training must not wait for a store
            self._upload = Thread(target=self._put, args=(data, self._upload), daemon=True)
            self._upload.start()

    def clear(self) -> None:
        """For when there is no next step, or it is to be another than the recorded one."""
        self.wait()
        self._records = {}
        with explained("delete", self._store.path(CHECKS)):
            self._store.delete(CHECKS)

    def wait(self) -> None:
        if self._upload is not None:
            self._upload.join()
            self._upload = None

    def _write(self, data: bytes) -> None:
        """Not `Store.put`: its fsync would queue behind the checkpoint that is being written."""
        temporary = self._store.path(f"{TEMPORARY}{os.urandom(6).hex()}")
        try:
            self._require_own()
            fd = disk.create(temporary)
            try:
                write_all(fd, [data])
            finally:
                disk.close(fd)
            disk.rename(temporary, self._store.path(CHECKS))
        except (OSError, StorageError):
            with contextlib.suppress(OSError):
                disk.unlink(temporary)

    def _put(self, data: bytes, earlier: Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        with contextlib.suppress(OSError, StorageError):
            self._require_own()
            self._store.put(CHECKS, data)
