"""Hashing the samples themselves, be they a data set in memory or a batch that was loaded."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

MOST_BYTES = 4 << 30
"""Of an array. A larger one is hashed by evenly spaced rows that hold this much."""
MOST_ITEMS = 20_000
"""Of a list of samples. A longer one is hashed by this many, evenly spaced."""
MOST_TABLE_BYTES = 256 << 20
"""Of a Hugging Face table, whose smallest columns are hashed first."""

_BLOCKS, _BLOCK = 64, 16
_DEEPEST = 8
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)


class Content:
    """Two hashes, as data that a script computes may round otherwise on another machine."""

    def __init__(self) -> None:
        self._bits, self._rounded = xxh3_64(), xxh3_64()
        self.is_partial = False
        """Whether it has passed over an object of a class that it does not know."""

    @property
    def bits(self) -> str:
        return self._bits.hexdigest()

    @property
    def rounded(self) -> str:
        """It covers all text and whole numbers, and a sample of the fractions to two digits."""
        return self._rounded.hexdigest()

    def add(self, value: Any, blocks: int = _BLOCKS, depth: int = _DEEPEST) -> None:
        """`blocks` is how many places of an array of fractions go into the rounded hash."""
        if isinstance(value, _ARRAYS):
            self._array(value, blocks, depth)
        elif isinstance(value, str):
            self._exact(_wherever_staged(value).encode(errors="surrogatepass"))
        elif isinstance(value, float) and not value.is_integer():
            self._bits.update(repr(value).encode())
            self._rounded.update(f"{value:.2g}".encode() if blocks else b"")
        elif isinstance(value, int | float | bytes | None):
            self._exact(value if isinstance(value, bytes) else repr(value).encode())
        elif depth and isinstance(value, Mapping):
            for key in sorted(value, key=str):
                self.add(value[key], blocks, depth - 1)
        elif depth and isinstance(value, list | tuple):
            self._items(value, blocks, depth - 1)
        elif depth and dataclasses.is_dataclass(type(value)):
            self.add(getattr(value, "__dict__", None), blocks, depth - 1)
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            self.add([column.to_numpy() for column in columns], blocks, depth)
        else:
            self.is_partial = True

    def _exact(self, data: Any) -> None:
        digest = xxh3_64(data).digest()
        self._bits.update(digest)
        self._rounded.update(digest)

    def _items(self, items: Any, blocks: int, depth: int) -> None:
        kinds = set(map(type, items))
        if kinds <= {int, bool}:
            self._exact(repr(list(items)).encode())
        elif kinds <= {int, float}:
            self._array(np.array(items, np.float64), blocks, depth)
        elif kinds == {str} and not any("/" in each for each in items[:: _every(len(items), 64)]):
            self._exact("\0".join(items).encode(errors="surrogatepass"))
        else:
            chosen = items[:: _every(len(items), MOST_ITEMS)]
            every = _every(len(chosen), _BLOCKS)
            each = blocks if len(chosen) <= 4 else min(blocks, 1)  # a sample's fields, or samples
            for index, item in enumerate(chosen):
                self.add(item, 0 if index % every else each, depth)

    def _array(self, array: Any, blocks: int, depth: int) -> None:
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_nested or array.is_meta:
                return
            array = array.detach()
        elif array.dtype.hasobject or array.dtype.kind in "US":
            self.add(array.tolist(), blocks, depth)
            return
        strides = array.stride() if isinstance(array, torch.Tensor) else array.strides
        if 0 in strides:  # as it was before `expand`
            array = array[tuple(slice(None if each else 1) for each in strides)]
        if array.nbytes > MOST_BYTES:
            array = array[:: _every(array.nbytes, MOST_BYTES)]
        flat = _flat(array)
        data = flat.view(np.uint8).data
        if flat.dtype.kind not in "fc" or (blocks and _is_whole(flat)):  # labels, as a rule
            self._exact(data)
            return
        self._bits.update(data)
        for start in range(0, len(flat), _every(len(flat), blocks)) if blocks else ():
            self._rounded.update(f"{np.abs(flat[start : start + _BLOCK]).sum():.2g}".encode())

    def add_table(self, table: Any, order: Any) -> None:
        """An Arrow table, in the `order` of a column of row numbers, however it is chunked."""
        room = MOST_TABLE_BYTES
        for name in sorted(table.column_names, key=lambda name: (table[name].nbytes >> 20, name)):
            if (room := room - table[name].nbytes) < 0:
                break
            self._column(table[name] if order is None else table[name].take(order))

    def _column(self, column: Any) -> None:
        import pyarrow as arrow
        import pyarrow.compute as compute

        kind, types = column.type, arrow.types
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            self._column(compute.list_value_length(column))
            self._column(compute.list_flatten(column))
        elif types.is_string(kind) or types.is_large_string(kind):
            texts = compute.fill_null(column.cast(arrow.large_string()), "").combine_chunks()
            self._column(lengths := arrow.chunked_array([compute.binary_length(texts)]))
            first = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset]
            self._exact(texts.buffers()[2].slice(first, compute.sum(lengths).as_py() or 0))
        elif types.is_primitive(kind):  # and no file, whose folder may differ between jobs
            self.add(column.to_numpy())


def _every(count: int, most: int) -> int:
    return max(1, -(-count // most))


def _flat(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        array = array.cpu().resolve_conj().resolve_neg()
        exotic = array.is_floating_point() and array.dtype.itemsize < 4
        # Not `numpy()`, which would forbid `resize_` on the user's tensor for good.
        array = np.from_dlpack(array.float() if exotic else array)
    return np.ascontiguousarray(array).reshape(-1)


def _is_whole(flat: np.ndarray) -> bool:
    if flat.nbytes > 64 << 20 or flat.dtype.kind == "c":
        return False
    return all(np.array_equal(part, np.rint(part)) for part in (flat[:256], flat))


def _wherever_staged(text: str) -> str:
    """A path counts by its last part, as the same files may be staged in another folder."""
    return os.path.basename(text) if "/" in text and " " not in text else text
