"""Reading a checkpoint while its job goes on, and may delete it at any moment.

A reader takes no lock. It keeps the checkpoint's files open, which on a file system keeps their
content. If they have gone all the same, it reads the checkpoint that has taken their place.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from surefoot.errors import Damage, StorageError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.storage.layout import step_path
from surefoot.storage.store import Source, Store

T = TypeVar("T")

_MOST_OPEN = 128  # well within the 256 files that macOS allows a process by default


def read_current(
    folder: RunFolder,
    choose: Callable[[], list[Manifest]],
    read: Callable[[list[Manifest]], T],
    once: Callable[[Callable[[], Any]], Any] = lambda work: work(),
) -> T:
    """`read` what `choose` gives, and choose again if the job deleted any of it meanwhile.

    On several processes, `once` runs a function on one of them, and gives all its result.
    """

    def any_gone() -> bool:
        return any(is_gone(folder, manifest) for manifest in manifests)

    while True:
        manifests = once(choose)
        try:
            return read(manifests)
        except StorageError:
            if not once(any_gone):
                raise


def is_gone(folder: RunFolder, manifest: Manifest) -> bool:
    """Whether the checkpoint has been pruned, or its step saved anew after a rollback."""
    with suppress(Damage):
        if folder.manifest(manifest.step).tensors != manifest.tensors:
            return True
    return manifest.step not in folder.steps()


@contextmanager
def held(folder: RunFolder, *manifests: Manifest) -> Iterator[RunFolder]:
    """The folder, with these checkpoints' files kept open.

    Without this, a reader that is slower than the job's saves would start again for ever.
    """
    if folder.local_path is None:  # an object store's files are copied as they are verified
        yield folder
        return
    names = [f"{step_path(each.step)}/{file}" for each in manifests for file in each.files]
    with ExitStack() as stack:
        sources = {}
        for name in names[:_MOST_OPEN]:
            with suppress(OSError):  # the reader comes to this file, and says what is wrong
                sources[name] = stack.enter_context(folder.store.open(name))
        view: Any = copy.copy(folder)
        view.store = _Holding(folder.store, sources)
        yield view


class _Holding:
    """A store that gives out the files that are open already."""

    def __init__(self, store: Store, sources: dict[str, Source]) -> None:
        self._store, self._sources = store, sources

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def open(self, name: str) -> Source:
        return _Lent(self._sources[name]) if name in self._sources else self._store.open(name)

    def open_copy(self, name: str, size: int, identity: str) -> Source:
        return self.open(name)


class _Lent(Source):
    def __init__(self, source: Source) -> None:
        self._source, self.size = source, source.size

    def read_into(self, offset: int, out: memoryview) -> None:
        self._source.read_into(offset, out)

    def close(self) -> None:
        """Its lender does."""
