"""A run's weights, for use outside it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoint.loader import open_entries
from surefoot.checkpoint.state import State
from surefoot.checkpoint.tensors import Shard, Stored, device_offset, shard_of
from surefoot.checkpoint.tree import map_leaves
from surefoot.errors import SurefootError, nearest
from surefoot.folder.folder import RunFolder
from surefoot.group import Group


def load_weights(
    folder: str | os.PathLike[str], which: str | int = "last", *, entry: str = "model"
) -> dict[str, Tensor]:
    """The tensors of one entry, on the CPU, under the bare model's own keys.

    `which` is "last", "best" or a kept step. Tensors that the run stores by hash alone
    (`frozen="reference"`) are left out.
    """
    with open_weights(folder, which, entry, Group()) as stored:
        return {key: value.read() for key, value in stored.items()}


@contextmanager
def open_weights(
    folder: str | os.PathLike[str], which: str | int, entry: str, group: Group
) -> Iterator[dict[str, Stored]]:
    """The same tensors, verified and still on disk."""
    source = RunFolder(folder)
    manifest = group.first(lambda: source.resolve(which))
    group.first(lambda: source.verify(manifest))
    with open_entries(source, manifest) as entries:
        saved = pick(entries, entry, source.location).items()
        yield {k: v for k, v in saved if isinstance(v, Stored) and v.fill is not None}


@contextmanager
def borrowed(state: State, folder: RunFolder, which: str | int, group: Group) -> Iterator[None]:
    """Put a checkpoint's weights into the live "model" entry, and the present ones back after."""
    manifest = group.first(lambda: folder.resolve(which))
    group.first(lambda: folder.verify(manifest))
    present = map_leaves(state.capture(), copied)
    with open_entries(folder, manifest, group) as entries:
        saved = pick(entries, "model", folder.location)
        reshaped = {*manifest.record.reshaped, *state.buffer_shapes()}
        if problems := state.differences("model", saved, reshaped):
            raise SurefootError(
                f"The weights in {folder.location} do not fit the model: {problems[0]}."
            )
        state.restore({"model": saved}, verify=False)
    try:
        yield
    finally:
        state.restore(present, verify=False)


def copied(value: Any) -> Any:
    """A live tensor's local parts, copied to the CPU and ready to be restored like saved ones."""
    if not isinstance(value, Tensor | Shard):
        return value
    shard = shard_of(value)
    parts = {start: part.to("cpu", copy=True) for start, part in shard.parts if part.numel()}

    def fill(start: int, out: Tensor) -> None:
        out.copy_(parts[start].reshape(out.shape))

    device = value.device if isinstance(value, Tensor) else torch.device("cpu")
    stored = Stored(shard.shape, shard.dtype, fill, device.type, device_offset(device))
    return stored.untiled(shard.cuts)


def pick(entries: dict[str, Any], entry: str, location: str) -> dict[str, Any]:
    """The saved value of an entry that holds tensors by name."""
    choices = [
        name
        for name, value in entries.items()
        if isinstance(value, dict) and not name.startswith("_")
    ]
    if entry not in choices:
        raise SurefootError(
            f"{location} holds no weights under the entry {entry!r}. "
            f"Name one with entry=. {nearest(entry, choices)}"
        )
    if entry == "model":  # a Trainer that averages its weights scores the averages
        averages = entries.get("_average") or {}
        return {key: averages.get(key, value) for key, value in entries[entry].items()}
    return entries[entry]
