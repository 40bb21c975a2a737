"""A run folder behind fsspec: an object store, or a remote file system. The manifest is the commit.

A folder cannot be renamed here, so a step's files are written in place. While they are incomplete,
a marker stands beside them. That tells an interrupted upload, which is litter, from a checkpoint
that lost its manifest, which is damage.
"""

import contextlib
import errno
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, TypeVar

from surefoot.errors import SurefootError
from surefoot.storage import transfer
from surefoot.storage.content import Invalid, checksum
from surefoot.storage.layout import (
    CHECKPOINTS,
    LEASE,
    MANIFEST,
    TEMPORARY,
    parse_step,
    step_name,
    step_path,
)
from surefoot.storage.spool import Spool
from surefoot.storage.store import MISSING, Content, Source, Store

T = TypeVar("T")
Listing = dict[str, dict[str, Any]]


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.root = url.rstrip("/")
        self._answered = False
        self._shared: Any = None
        self._per_thread = threading.local()
        self._spool: Spool | None = None
        self._write_guard: Callable[[], None] | None = None
        self._listings: dict[str, Listing] | None = None

    @property
    def _fs(self) -> Any:
        """A backend that is not asynchronous, such as sftp, has a connection for each thread."""
        fs = self._shared or getattr(self._per_thread, "fs", None)
        if fs is None:
            fs = self._per_thread.fs = self._connect()
            self._shared = fs if fs.async_impl else None
        return fs

    def _connect(self) -> Any:
        import fsspec

        try:
            # Other jobs change the folder, so a cached listing would be stale.
            return fsspec.url_to_fs(self.root, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise SurefootError(
                f"{self.root} cannot be opened: {error}. Give a path, or a URL whose fsspec "
                "package is installed."
            ) from error

    @cached_property
    def _renames(self) -> bool:
        """Whether this is a file system, where a write can be seen half done and a rename not."""
        from fsspec import AbstractFileSystem

        return not self._fs.async_impl and type(self._fs).mv is not AbstractFileSystem.mv

    def _key(self, name: str) -> str:
        return str(self._fs._strip_protocol(self.path(name)))

    def retry_whole(self, action: Callable[[], T]) -> T:
        return self._try(lambda: transfer.as_whole(action), writing=True)

    def guard_writes(self, check: Callable[[], None] | None) -> None:
        self._write_guard = check

    def _try(self, action: Callable[[], T], *, writing: bool = False) -> T:
        def briefly() -> bool:
            # A store that has never answered is more likely mistyped than down.
            return self.hurried or not (self._answered or writing)

        guard = None
        if writing:
            guard, self._listings = self._write_guard, None
        try:
            result = transfer.retry(action, self.root, briefly=briefly, before_each=guard)
        except MISSING:
            self._answered = True
            raise
        self._answered = True
        return result

    # Reading

    def remember_listings(self) -> None:
        top = self._list_anew("")
        # One that lacks this job's own lease may lack anything, and the run would pass for new.
        self._listings = {"": top} if LEASE in top else None

    def _require_listed(self, name: str) -> None:
        """Spare the request for what the remembered top of the folder shows to be absent."""
        if name and self._listings is not None and name.partition("/")[0] not in self._list(""):
            raise FileNotFoundError(self.path(name))

    def open(self, name: str) -> Source:
        self._require_listed(name)
        key = self._key(name)
        found = self._try(lambda: self._fs.info(key))
        if found["type"] != "file":
            raise FileNotFoundError(self.path(name))
        return _ObjectSource(found["size"], partial(self._get, key))

    def read_range(self, name: str, offset: int, out: memoryview) -> None:
        out[:] = self._get(self._key(name), offset, offset + len(out))

    def _get(self, key: str, start: int, stop: int) -> bytes:
        # Not `fs.open`: s3fs's own file fails once a live run has replaced the object.
        data = self._try(lambda: self._fetch(key, start, stop))
        if len(data) != stop - start:
            raise Invalid("it ends too early")
        return data

    def _fetch(self, key: str, start: int, stop: int) -> bytes:
        return self._fs.cat_file(key, start=start, end=stop)

    def open_copy(self, name: str, size: int, identity: str) -> Source:
        folder, file = posixpath.split(name)
        identity = checksum(os.fsencode(f"{self.path(folder)} {identity}"))
        if self._spool is None or self._spool.identity != identity:
            self.drop_copies()
            self._spool = Spool(identity)
        return self._spool.open(file, size, lambda: self.open(name))

    def drop_copies(self, name: str | None = None) -> None:
        if self._spool and name:
            self._spool.forget(posixpath.basename(name))
        elif self._spool:
            self._spool.close()
            self._spool = None

    def _list(self, folder: str) -> Listing:
        if (known := self._listings) is None:
            return self._list_anew(folder)
        if folder not in known:
            known[folder] = self._list_anew(folder)
        return known[folder]

    def _list_anew(self, folder: str) -> Listing:
        key = self._key(folder).rstrip("/")
        try:
            self._require_listed(folder)
            entries = self._try(lambda: self._entries(key))
        except MISSING:
            return {}
        # A listing may hold the folder itself, and some servers drop a doubled slash from names.
        inside = (entry for entry in entries if _components(entry["name"]) != _components(key))
        return {_components(entry["name"])[-1]: entry for entry in inside}

    def _entries(self, key: str) -> list[dict[str, Any]]:
        try:
            return self._fs.ls(key, detail=True)
        except FileNotFoundError as error:
            # SMB lists the names, and then looks at each. That does not mean an absent folder.
            if self._renames and self._fs.isdir(key):
                raise OSError(errno.EAGAIN, "a file was deleted during a listing") from error
            raise

    def names(self, folder: str = "") -> list[str]:
        return sorted(self._list(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        return {n: e["size"] for n, e in self._list(folder).items() if e["type"] == "file"}

    # Writing

    def add(self, name: str, content: Content, size: int) -> None:
        self._in_folder(
            name, lambda: self._try(lambda: self._upload(name, content, size), writing=True)
        )

    def replace(self, name: str, content: Content, size: int) -> None:
        if not self._renames:
            return self.add(name, content, size)
        temporary = TEMPORARY + os.urandom(6).hex()

        def write() -> None:
            self.add(temporary, content, size)
            self._in_folder(name, lambda: self._rename(temporary, name))

        self.retry_whole(write)

    def _rename(self, source: str, target: str) -> None:
        keys = self._key(source), self._key(target)
        try:
            self._fs.mv(*keys)
        except OSError as error:
            if error.errno != errno.EEXIST:
                raise
            self.delete_file(target)  # SMB does not rename over a file
            self._fs.mv(*keys)

    def _in_folder(self, name: str, write: Callable[[], object]) -> None:
        """Write a file, on a backend that may have real directories."""
        try:
            write()
        except FileNotFoundError:
            folder = self._key(posixpath.dirname(name))
            self._try(lambda: self._fs.makedirs(folder, exist_ok=True), writing=True)
            write()

    def _upload(self, name: str, content: Content, size: int) -> None:
        key = self._key(name)
        if size <= transfer.PART_BYTES:
            self._fs.pipe_file(key, b"".join(content()))
            return
        each = transfer.part_bytes(size)
        file = self._fs.open(key, "wb", block_size=each)
        try:
            for part in transfer.equal_parts(content(), each):
                file.write(part)
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            # Closing, even by the garbage collector, would publish the part written so far.
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    def delete_file(self, name: str) -> None:
        key = self._key(name)
        with contextlib.suppress(*MISSING):
            self._try(lambda: self._fs.rm_file(key), writing=True)

    def _delete_folder(self, name: str) -> None:
        """A real directory outlives its files."""
        key = self._key(name)

        def delete() -> None:
            # On ADLS, rmdir does nothing, and an empty directory is deleted as a file.
            for remove in (self._fs.rmdir, self._fs.rm_file):
                if not self._fs.isdir(key):
                    return
                remove(key)

        with contextlib.suppress(*MISSING):
            self._try(delete, writing=True)

    def delete(self, name: str) -> None:
        entries = self._list(name)
        files = [f"{name}/{child}" for child, entry in entries.items() if entry["type"] == "file"]
        list(transfer.in_parallel(self.delete_file, files))
        for child, entry in entries.items():
            if entry["type"] != "file":
                self.delete(f"{name}/{child}")
        self._delete_folder(name)
        if not entries:
            self.delete_file(name)

    def share(self, source: str, target: str) -> None:
        keys = self._key(source), self._key(target)
        try:
            self._in_folder(
                target, lambda: self._try(lambda: self._fs.cp_file(*keys), writing=True)
            )
        except NotImplementedError:
            with self.open(source) as opened:
                self.add(target, opened.chunks, opened.size)

    def _copy(self, source: str, target: str) -> None:
        """Copy a file or a tree. The backends' own walks take names for patterns."""
        entries = self._list(source)
        for child, entry in entries.items():
            copy = self.share if entry["type"] == "file" else self._copy
            copy(f"{source}/{child}", f"{target}/{child}")
        if not entries and self._try(lambda: self._fs.isfile(self._key(source))):
            self.share(source, target)

    def move(self, source: str, target: str) -> None:
        self._copy(source, target)
        self.delete(source)

    # Checkpoints

    def _listed_steps(self) -> tuple[set[int], set[int]]:
        """The steps that have files, and those that have a marker."""
        names = self.names(CHECKPOINTS)
        present = {parse_step(n) for n in names}
        marked = {parse_step(n.removeprefix(TEMPORARY)) for n in names if n.startswith(TEMPORARY)}
        return {s for s in present if s is not None}, {s for s in marked if s is not None}

    def _committed(self, step: int) -> bool:
        return MANIFEST in self.names(step_path(step))

    def steps(self) -> list[int]:
        present, marked = self._listed_steps()
        return sorted(s for s in present if s not in marked or self._committed(s))

    def begin(self, step: int, token: str) -> str:
        self.drop_copies()
        self.put(_marker(step), b"")
        return step_path(step)

    def commit(self, step: int, staging: str, manifest: bytes) -> None:
        self.put(f"{staging}/{MANIFEST}", manifest)
        self.delete_file(_marker(step))

    def abort(self, step: int, staging: str) -> None:
        """Leave the files to the next sweep: the store is probably down, and they are marked."""

    def retire(self, step: int, to: str | None) -> None:
        if to is not None:
            self._copy(step_path(step), to)
        self.put(_marker(step), b"")
        self.delete_file(f"{step_path(step)}/{MANIFEST}")
        self.delete(step_path(step))
        self.delete_file(_marker(step))

    def sweep(self) -> None:
        for step in self._listed_steps()[1]:
            if not self._committed(step):
                self.delete(step_path(step))
            self.delete_file(_marker(step))
        for name in self.names() if self._renames else ():
            if name.startswith(TEMPORARY):
                self.delete_file(name)


def _components(key: str) -> list[str]:
    return [each for each in key.split("/") if each]


def _marker(step: int) -> str:
    return f"{CHECKPOINTS}/{TEMPORARY}{step_name(step)}"


class _ObjectSource(Source):
    """Fetches exactly the bytes that are asked for, a large range in parallel parts."""

    def __init__(self, size: int, get: Callable[[int, int], bytes]) -> None:
        self.size, self._get = size, get

    def read_into(self, offset: int, out: memoryview) -> None:
        done = 0
        for part in self._parts(offset, offset + len(out)):
            out[done : done + len(part)] = part
            done += len(part)

    def chunks(self) -> Iterator[bytes]:
        return self._parts(0, self.size)

    def _parts(self, start: int, stop: int) -> Iterator[bytes]:
        def get(offset: int) -> bytes:
            return self._get(offset, min(offset + transfer.PART_BYTES, stop))

        offsets = range(start, stop, transfer.PART_BYTES)
        return transfer.in_parallel(get, offsets) if len(offsets) > 1 else map(get, offsets)

    def close(self) -> None:
        """No request stays open between reads."""
