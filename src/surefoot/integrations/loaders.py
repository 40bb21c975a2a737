"""A framework's training loader, in the form that `open_feed` takes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from surefoot.data.sampler import shards_itself


def as_given(loader: Any, processes: int) -> DataLoader:
    """The same batches on each process as the framework would take: it has shared them out."""
    if isinstance(loader, IterableDataset):
        return DataLoader(loader, batch_size=None, collate_fn=_unchanged)
    if not isinstance(loader, DataLoader) or _iterates_its_own_way(loader):
        return stream_of_batches(lambda: loader)
    batched = loader.batch_sampler is not None
    items: Any = loader.batch_sampler if batched else loader.sampler
    if processes == 1 or isinstance(loader.dataset, IterableDataset) or shards_itself(items):
        return loader
    own = _OwnShare(items, processes)
    order: dict[str, Any] = {"batch_sampler": own} if batched else {"sampler": own}
    return DataLoader(
        loader.dataset,
        batch_size=1 if batched else None,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        **order,
    )


def stream_of_batches(epoch: Callable[[], Iterable[Any]]) -> DataLoader:
    """For batches that no sampler orders. A resume reads them again up to its place."""
    return DataLoader(_Batches(epoch), batch_size=None, collate_fn=_unchanged)


def _unchanged(batch: Any) -> Any:
    return batch


def _iterates_its_own_way(loader: DataLoader) -> bool:
    """A feed reads a loader's data set itself, and would miss what a subclass's `__iter__` does."""
    return not type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


class _OwnShare:
    """Marks a sampler as one that already gives this process's share, as its attribute says."""

    def __init__(self, sampler: Any, processes: int) -> None:
        self.sampler, self.num_replicas = sampler, processes

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)


class _Batches(IterableDataset):
    def __init__(self, epoch: Callable[[], Iterable[Any]]) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        yield from self._epoch()
