"""Checking the user's data and settings, and picking the feed for them."""

import logging
import os
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from surefoot.data.feed import Batch, Cursor, Feed, Loading
from surefoot.data.loaders import differs_between_processes, hold_other_samples, open_loader
from surefoot.data.mix import mark_splits
from surefoot.data.permutation import Indices
from surefoot.data.planned import PlannedFeed
from surefoot.data.prefetch import PrefetchingFeed
from surefoot.data.prepared import as_iterated, iterates_its_own_way, open_prepared
from surefoot.data.streams import StreamFeed
from surefoot.data.workers import Crew
from surefoot.errors import SurefootError
from surefoot.group import Group

log = logging.getLogger("surefoot")

_OTHER_DATA = (
    "The processes hold data sets of different lengths or splits, or with other samples. Give each "
    "the whole data set, with anything random in its making seeded alike, and surefoot shares it "
    "out; or wrap each process's own part in a DataLoader."
)


def open_feed(data: Any, loading: Loading, seed: int, group: Group) -> Feed:
    """The feed for training. It checks all it can, and loads nothing."""
    feed = _open(data, loading, seed, group, training=True)
    if loading.prefetch_to is None:
        return feed
    # Workers load ahead anyway. Without them, the user's code may change the data between steps.
    workers = data.num_workers if isinstance(data, DataLoader) else loading.workers
    return PrefetchingFeed(feed, loading.prefetch_to, ahead=loading.persistent or workers > 0)


def in_order(data: Any, loading: Loading, seed: int, group: Group) -> Generator[Batch, None, None]:
    """One pass for evaluation: in the data's order, each sample once over all processes.

    A DataLoader's own settings win over `loading`, which may be those of the training data.
    """
    loading = replace(loading, shuffle=False, drop_last=False, persistent=False)
    return _one_pass(_open(data, loading, seed, group, training=False))


def _one_pass(feed: Feed) -> Generator[Batch, None, None]:
    try:
        yield from feed.epoch(Cursor())
    finally:
        feed.close()


def _open(data: Any, loading: Loading, seed: int, group: Group, *, training: bool) -> Feed:
    loading = _checked(loading)
    if (prepared := open_prepared(data, loading, seed, group, training)) is not None:
        return prepared
    if isinstance(data, DataLoader):
        feed = open_loader(data, loading, seed, group, training)
        if iterates_its_own_way(data):
            return as_iterated(data, feed, seed, group, training)
        if training and hold_other_samples(feed, group):
            return open_loader(data, loading, seed, group, training, own_part=True)
        return feed
    stream = _is_stream(data)
    if stream and (loading.lengths is not None or loading.max_tokens is not None):
        raise SurefootError(
            "lengths and max_tokens need a data set with a length, and this is a stream. "
            "Pass batch_size, or let the stream make batches: DataLoader(stream, batch_size=None)."
        )
    if loading.batch_size is None and loading.max_tokens is None:
        raise SurefootError(
            "batch_size is missing. Pass it, or lengths with max_tokens. If the items are "
            "batches already, pass DataLoader(data, batch_size=None) as the data."
        )
    if loading.batch_size is not None and loading.max_tokens is not None:
        raise SurefootError(
            f"batch_size={loading.batch_size} and max_tokens={loading.max_tokens} both set the "
            "size of a batch. Pass only one of them."
        )
    if stream:
        if training and loading.workers > 1 and group.rank == 0:
            log.warning(
                "One worker reads the stream, so that its order is the same for any workers=. "
                "If it shards itself by worker, pass DataLoader(stream, num_workers=%d).",
                loading.workers,
            )
        # Several readers would each repeat the stream or, if it shards itself, change its order.
        crew = Crew(min(loading.workers, 1), loading.persistent, 2 * max(loading.workers, 1))
        return StreamFeed(data, loading, crew, seed, group, training)
    if differs_between_processes(data, group):
        raise SurefootError(_OTHER_DATA)
    if training:
        mark_splits(data)
    crew = Crew(loading.workers, loading.persistent)
    feed = PlannedFeed(data, loading, crew, seed, group, training)
    if training and hold_other_samples(feed, group):
        raise SurefootError(_OTHER_DATA)
    return feed


def _is_stream(data: Any) -> bool:
    if isinstance(data, IterableDataset):
        return True
    if isinstance(data, str | bytes | os.PathLike):
        advice = "Read it into a data set or a list of samples first."
    elif isinstance(data, Mapping) and 0 not in data:
        advice = (
            f"Pick one of its entries ({', '.join(map(repr, list(data)[:5]))}), or, if they "
            "are columns, pass torch.utils.data.StackDataset(**data)."
        )
    elif isinstance(data, torch.Tensor | np.ndarray) and data.ndim == 0:
        advice = "Its first dimension must count the samples."
    elif isinstance(data, set | frozenset):
        advice = "Its order can change from one start to the next: pass sorted(data)."
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return False
    elif isinstance(data, Iterable):
        return True
    else:
        advice = "Pass a DataLoader, or an object with __len__ and __getitem__, or with __iter__."
    raise SurefootError(f"The data is a {type(data).__name__}, not a data set. {advice}")


def _checked(loading: Loading) -> Loading:
    """The settings as plain values, with `lengths` as an array."""
    numbers: dict[str, Any] = {}
    for name, least in (
        ("batch_size", 1),
        ("micro_batch_size", 1),
        ("max_tokens", 1),
        ("workers", 0),
    ):
        value = getattr(loading, name)
        if value is None and name != "workers":
            continue
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise SurefootError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        numbers[name] = int(value)
    if loading.collate_fn is not None and not callable(loading.collate_fn):
        raise SurefootError(
            f"collate_fn must be a function of a list of samples, not {loading.collate_fn!r}."
        )
    if loading.max_tokens is not None and loading.lengths is None:
        raise SurefootError("max_tokens needs lengths=, the number of tokens in each sample.")
    if loading.max_tokens is not None and loading.drop_last:
        raise SurefootError("With max_tokens no batch is short, so leave drop_last out.")
    return replace(
        loading,
        **numbers,
        shuffle=bool(loading.shuffle),
        drop_last=bool(loading.drop_last),
        collate_fn=None if loading.collate_fn is default_collate else loading.collate_fn,
        lengths=None if loading.lengths is None else _lengths(loading.lengths, loading.max_tokens),
    )


def _lengths(given: Any, max_tokens: int | None) -> Indices:
    refusal = "lengths must be a list or array of whole numbers, 0 or more: one for each sample."
    try:
        values = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else given, dtype=float)
    except (TypeError, ValueError) as error:
        raise SurefootError(refusal) from error
    if (
        values.ndim != 1
        or not (np.isfinite(values) & (values >= 0) & (values == values.round())).all()
    ):
        raise SurefootError(refusal)
    lengths = values.astype(np.int64)
    if max_tokens is not None and lengths.max(initial=0) > max_tokens:
        raise SurefootError(
            f"Sample {lengths.argmax()} has length {lengths.max()}, so no batch of "
            f"max_tokens={max_tokens} can hold it. Raise max_tokens, or shorten or remove the "
            f"{(lengths > max_tokens).sum()} that are too long."
        )
    return lengths
