"""A run's weights, for use outside it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from surefoot.checkpoint.loader import open_entries
from surefoot.checkpoint.state import State
from surefoot.checkpoint.tensors import Shard, Stored, shard_of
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
    source = RunFolder(folder)
    manifest = source.resolve(which)
    source.verify(manifest)
    with open_entries(source, manifest) as entries:
        saved = pick(entries, entry, source.location)
        return {
            key: value.read()
            for key, value in saved.items()
            if isinstance(value, Stored) and value.fill is not None
        }


@contextmanager
def borrowed(state: State, folder: RunFolder, which: str | int, group: Group) -> Iterator[None]:
    """Put a checkpoint's weights into the live "model" entry, and the present ones back after."""
    manifest = group.first(lambda: folder.resolve(which))
    group.first(lambda: folder.verify(manifest))
    present = map_leaves(state.capture(), copied)
    with open_entries(folder, manifest, group) as entries:
        saved = pick(entries, "model", folder.location)
        reshaped = {*manifest.run.get("reshaped", ()), *state.buffer_shapes()}
        if problems := state.differences("model", saved, reshaped):
            raise SurefootError(
                f"The weights in {folder.location} do not fit the model: {problems[0]}."
            )
        state.restore({"model": saved})
    try:
        yield
    finally:
        state.restore(present)


def copied(value: Any) -> Any:
    """A live tensor's local parts, copied to the CPU and ready to be restored like saved ones."""
    if not isinstance(value, Tensor | Shard):
        return value
    shard = shard_of(value)
    parts = {start: part.to("cpu", copy=True) for start, part in shard.parts if part.numel()}

    def fill(start: int, out: Tensor) -> None:
        out.copy_(parts[start].reshape(out.shape))

    device = value.device.type if isinstance(value, Tensor) else "cpu"
    return Stored(shard.shape, shard.dtype, fill, device)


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
    return entries[entry]
