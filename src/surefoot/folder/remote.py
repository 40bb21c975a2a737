"""A run folder in an object store, through fsspec. The manifest is the commit.

There is no rename here, so a step's files are written in place. While they are incomplete, a marker
stands beside them. That tells an interrupted upload, which is litter, from a checkpoint that lost
its manifest, which is damage.
"""

import contextlib
import errno
import logging
import math
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

from surefoot.errors import SurefootError, need
from surefoot.folder.document import Invalid
from surefoot.folder.layout import (
    CHECKPOINTS,
    MANIFEST,
    TEMPORARY,
    parse_step,
    step_name,
    step_path,
)
from surefoot.folder.store import MISSING, Content, Source, Store

T = TypeVar("T")
log = logging.getLogger("surefoot")

RETRY_SECONDS = 600.0
BRIEF_SECONDS = 10.0
BLOCK_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 takes 10,000
_HOPELESS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")
_part_of_whole = ContextVar("part_of_whole", default=False)


def retry_seconds() -> float:
    text = os.environ.get("SUREFOOT_RETRY_SECONDS", str(RETRY_SECONDS))
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise SurefootError(f"SUREFOOT_RETRY_SECONDS is {text!r}. Set it to a number of seconds.")


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.root = url.rstrip("/")
        self._answered = False

    @cached_property
    def _fs(self) -> Any:
        import fsspec

        if self.root.startswith(("s3://", "s3a://")):
            need("s3fs", "s3")
        try:
            # Other jobs change the folder, so a cached listing would be stale.
            return fsspec.url_to_fs(self.root, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise SurefootError(
                f"{self.root} cannot be opened: {error}. Give a path, or a URL whose fsspec "
                "package is installed."
            ) from error

    def _key(self, name: str) -> str:
        return str(self._fs._strip_protocol(self.path(name)))

    def retry_whole(self, action: Callable[[], T]) -> T:
        def attempt() -> T:
            before = _part_of_whole.set(True)
            try:
                return action()
            finally:
                _part_of_whole.reset(before)

        return self._try(attempt, writing=True)

    def _try(self, action: Callable[[], T], *, writing: bool = False) -> T:
        """Repeat an action, which must be safe to repeat, until it works or time is up."""
        if _part_of_whole.get():
            return action()
        patience = retry_seconds()
        # A store that has never answered is more likely mistyped than down.
        if self.hurried or not (self._answered or writing):
            patience = min(patience, BRIEF_SECONDS)
        began = time.monotonic()
        pause = 0.1
        while True:
            try:
                result = action()
            except MISSING:
                self._answered = True
                raise
            except (PermissionError, SurefootError, Invalid):
                raise
            except Exception as error:  # each backend has its own, few of them OSError
                cause = f"{type(error).__name__}: {error}"
                if type(error).__name__ in _HOPELESS:
                    raise PermissionError(errno.EACCES, cause) from error
                waited = time.monotonic() - began
                if waited >= patience:
                    raise OSError(errno.EIO, f"{cause} (tried for {waited:.0f} s)") from error
                if pause == 0.1:
                    log.warning("%s failed (%s). Trying for %g s.", self.root, cause, patience)
                time.sleep(min(pause, patience - waited))
                pause = min(2 * pause, 10.0)
            else:
                self._answered = True
                return result

    def open(self, name: str) -> Source:
        key = self._key(name)
        found = self._try(lambda: self._fs.info(key))
        if found["type"] != "file":
            raise FileNotFoundError(self.path(name))
        return _ObjectSource(
            lambda start, end: self._try(lambda: self._fs.cat_file(key, start=start, end=end)),
            found["size"],
        )

    def _list(self, folder: str) -> dict[str, dict[str, Any]]:
        prefix = self._key(folder) + "/"
        try:
            entries = self._try(lambda: self._fs.ls(prefix[:-1], detail=True))
        except MISSING:
            return {}
        named = {e["name"].rstrip("/")[len(prefix) :]: e for e in entries}
        named.pop("", None)  # the folder's own placeholder
        return named

    def names(self, folder: str = "") -> list[str]:
        return sorted(self._list(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        return {n: e["size"] for n, e in self._list(folder).items() if e["type"] == "file"}

    def replace(self, name: str, content: Content, size: int) -> None:
        key = self._key(name)
        self._try(lambda: self._upload(key, content, size), writing=True)

    add = replace

    def _upload(self, key: str, content: Content, size: int) -> None:
        if size <= BLOCK_BYTES:
            self._fs.pipe_file(key, b"".join(content()))
            return
        file = self._fs.open(key, "wb", block_size=max(BLOCK_BYTES, math.ceil(size / _MAX_PARTS)))
        try:
            for chunk in content():
                file.write(chunk)
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            # Closing, even by the garbage collector, would publish the part written so far.
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    def _files(self, name: str) -> list[str]:
        """Every object at or under a name. The backends' own walks take names for patterns."""
        entries = self._list(name)
        files = [] if entries else [name]
        for child, entry in entries.items():
            path = f"{name}/{child}"
            files += [path] if entry["type"] == "file" else self._files(path)
        return files

    def _delete_file(self, name: str) -> None:
        key = self._key(name)
        with contextlib.suppress(*MISSING):
            self._try(lambda: self._fs.rm_file(key), writing=True)

    def delete(self, name: str) -> None:
        for file in self._files(name):
            self._delete_file(file)

    def share(self, source: str, target: str) -> None:
        keys = self._key(source), self._key(target)
        self._try(lambda: self._fs.cp_file(*keys), writing=True)

    def _copy(self, source: str, target: str) -> None:
        for file in self._files(source):
            self.share(file, target + file[len(source) :])

    def move(self, source: str, target: str) -> None:
        self._copy(source, target)
        self.delete(source)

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
        self.put(_marker(step), b"")
        return step_path(step)

    def commit(self, step: int, staging: str, manifest: bytes) -> None:
        self.put(f"{staging}/{MANIFEST}", manifest)
        self._delete_file(_marker(step))

    def abort(self, step: int, staging: str) -> None:
        """Leave the files to the next sweep: the store is probably down, and they are marked."""

    def retire(self, step: int, to: str | None) -> None:
        if to is not None:
            self._copy(step_path(step), to)
        self.put(_marker(step), b"")
        self._delete_file(f"{step_path(step)}/{MANIFEST}")
        self.delete(step_path(step))
        self._delete_file(_marker(step))

    def sweep(self) -> None:
        for step in self._listed_steps()[1]:
            if not self._committed(step):
                self.delete(step_path(step))
            self._delete_file(_marker(step))
        self._abort_uploads()

    def _abort_uploads(self) -> None:
        """S3 keeps, and bills for, the parts of an upload whose job was killed."""
        if not hasattr(self._fs, "abort_mpu"):
            return
        bucket, _, prefix = self._key(CHECKPOINTS).partition("/")
        with contextlib.suppress(Exception):  # it takes permissions that a job may well lack
            found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix + "/")
            for upload in found.get("Uploads", []):
                self._fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def _marker(step: int) -> str:
    return f"{CHECKPOINTS}/{TEMPORARY}{step_name(step)}"


class _ObjectSource(Source):
    """Fetches whole blocks, so that many small tensors cost one request."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self.size = size
        self._fetch = fetch
        self._start = 0
        self._block = memoryview(b"")

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            if not self._start <= offset < self._start + len(self._block):
                start = offset - offset % BLOCK_BYTES
                end = min(start + BLOCK_BYTES, self.size)
                block = self._fetch(start, end) if offset < end else b""
                if start + len(block) <= offset:
                    raise Invalid("it ends too early")
                self._start, self._block = start, memoryview(block)
            part = self._block[offset - self._start :][: len(out)]
            out[: len(part)] = part
            out, offset = out[len(part) :], offset + len(part)

    def close(self) -> None:
        self._block = memoryview(b"")
