"""Loaders that Accelerate or Fabric has prepared. Neither package is imported.

Such a loader has shared its samples out already, and moves each batch to its device. Accelerate's
also tells `accumulate` which batch ends the epoch. A feed reads the loader within, and does those
three things in its place.
"""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from surefoot.data.feed import Batch, Cursor, Feed, Loading
from surefoot.data.loaders import open_loader
from surefoot.data.nested import to_device
from surefoot.data.sampler import layers
from surefoot.findings import Finding
from surefoot.group import Group


def is_a(value: Any, package: str, name: str) -> bool:
    """By `type`, since Accelerate's loaders give the class of what they wrap as their own."""
    kinds = type(value).__mro__
    return any(k.__name__ == name and k.__module__.startswith(package) for k in kinds)


def open_prepared(
    loader: Any, loading: Loading, seed: int, group: Group, training: bool
) -> Feed | None:
    """The feed for a prepared loader, or None for any other data."""
    if is_a(loader, "lightning", "_FabricDataLoader"):
        feed = open_loader(loader._dataloader, loading, seed, group, training)
        return _PreparedFeed(feed, loader.device)
    if not is_a(loader, "accelerate", "DataLoaderAdapter"):
        return None
    base = loader.base_dataloader
    dispatches = is_a(loader, "accelerate", "DataLoaderDispatcher")
    device = loader.state.device if dispatches else loader.device
    if not training:
        return _PreparedFeed(open_loader(_whole(base), loading, seed, group, False), device)

    items = base.sampler if base.batch_sampler is None else base.batch_sampler
    for layer in layers(items):
        if is_a(layer, "accelerate", "SeedableRandomSampler"):
            layer.initial_seed = seed  # by default it is whatever torch began this start with
    dealt = any(map(_is_shard, [base.dataset, *layers(items)]))
    feed = open_loader(base, loading, seed, group, True, dealt=dealt)
    if not (loader.skip_batches or (dispatches and group.size > 1)):
        return _PreparedFeed(feed, device, loader)
    own = DataLoader(_Batches(loader), batch_size=None, collate_fn=_unchanged)
    # The loader within describes the data: a dispatcher gives no batch without the other processes.
    return _PreparedFeed(open_loader(own, Loading(), seed, group, True), device, loader, feed)


def _is_shard(value: Any) -> bool:
    names = ("BatchSamplerShard", "IterableDatasetShard")
    return any(is_a(value, "accelerate", name) for name in names)


def _whole(loader: DataLoader) -> DataLoader:
    """Without Accelerate's sharding, which pads with samples that an evaluation would count."""
    whole = copy.copy(loader)
    for name in ("dataset", "sampler", "batch_sampler"):
        if _is_shard(part := getattr(loader, name)):
            # A DataLoader refuses to have these assigned.
            vars(whole)[name] = part.dataset if name == "dataset" else part.batch_sampler
    return whole


class _Batches(IterableDataset):
    """The loader's own batches, where only its `__iter__` knows them. A resume reads them again."""

    def __init__(self, loader: Any) -> None:
        # Its methods, and not the loader, whose counters are no state of the stream's.
        self._start, self.set_epoch = loader.__iter__, loader.set_epoch

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _unchanged(batch: Any) -> Any:
    return batch


class _PreparedFeed(Feed):
    def __init__(
        self, feed: Feed, device: Any, loader: Any = None, described: Feed | None = None
    ) -> None:
        """`loader` is Accelerate's, which is to be told where the epoch ends."""
        self._feed, self._device, self._loader = feed, device, loader
        self._described = described or feed

    def epoch(self, cursor: Cursor) -> Generator[Batch, None, None]:
        loader = self._loader
        with closing(self._feed.epoch(cursor)) as batches:
            for batch in batches:
                for part in batch.micro_batches if self._device is not None else ():
                    part.moved = to_device(part.data, self._device)
                if loader is None:
                    yield batch
                    continue
                loader.begin()
                loader.end_of_dataloader = batch.last
                try:
                    yield batch
                finally:
                    loader.end()

    def seek(self, cursor: Cursor) -> Finding | None:
        return self._feed.seek(cursor)

    def steps_in(self, epoch: int) -> int | None:
        return self._feed.steps_in(epoch)

    def steps_if_quick(self, epoch: int) -> int | None:
        return self._feed.steps_if_quick(epoch)

    def describe(self) -> dict[str, Any]:
        return self._described.describe()

    def close(self) -> None:
        self._feed.close()
