"""Tensors and arrays that the loop made as views of others in the state, or of each other."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np
from torch import Tensor

from surefoot.state.kinds import Path
from surefoot.state.tensors import has_memory


class Overlap(TypedDict):
    """Where a view lies. The offset and the size count elements."""

    base: Path
    size: int
    """0 if it is in the base's memory. Else the base only names a block that its views share."""
    offset: int
    strides: list[int]


class _Span(NamedTuple):
    """The addresses of the lowest byte, after the highest, and of the first element."""

    low: int
    high: int
    first: int


def find(made: Collection[Path], everything: Mapping[Path, Any]) -> Iterator[tuple[Path, Overlap]]:
    """Those of `made` that overlap another of `everything`."""
    sharing: dict[Any, dict[Path, _Span]] = defaultdict(dict)
    for path, value in everything.items():
        if (memory := _memory(value)) is not None:
            sharing[memory][path] = _span(value)

    def overlap(path: Path, base: Path, offset_bytes: int, size_bytes: int) -> Overlap:
        value = everything[path]
        strides = list(value.stride() if isinstance(value, Tensor) else value.strides)
        offset, size = offset_bytes // value.itemsize, size_bytes // value.itemsize
        return {"base": base, "size": size, "offset": offset, "strides": strides}

    for spans in (each for each in sharing.values() if len(each) > 1):
        bases = [(path, span) for path, span in spans.items() if path not in made]
        loose = {}
        for path, span in ((p, s) for p, s in spans.items() if p in made):
            around = ((p, s) for p, s in bases if s.low < span.high and span.low < s.high)
            if base := next(around, None):
                yield path, overlap(path, base[0], span.first - base[1].first, 0)
            else:
                loose[path] = span
        for paths, low, high in _touching(loose):
            for path in paths if len(paths) > 1 else ():
                yield path, overlap(path, paths[0], loose[path].first - low, high - low)


def view(base: Any, shape: tuple[int, ...], overlap: Overlap) -> Any:
    """The view in a restored base or a new block, or None if that is too small for it now."""
    offset, strides = overlap["offset"], overlap["strides"]
    try:
        if has_memory(base):
            return base.detach().as_strided(shape, strides, base.storage_offset() + offset)
        if isinstance(base, np.ndarray):
            root = _root(base)
            start = base.ctypes.data - root.ctypes.data + offset * base.itemsize
            return np.ndarray(shape, base.dtype, root.ravel("K"), start, strides)
    except (RuntimeError, TypeError, ValueError):
        pass
    return None


def extent(value: Any) -> Any:
    """What two tensors or arrays have in common if they are the very same elements, else None."""
    return None if _memory(value) is None else (_span(value), value.nbytes)


def _touching(spans: Mapping[Path, _Span]) -> list[tuple[list[Path], int, int]]:
    """The groups that overlap, each with the range of addresses that it covers."""
    groups: list[tuple[list[Path], int, int]] = []
    for path, span in sorted(spans.items(), key=lambda item: item[1].low):
        joins = groups and span.low < groups[-1][2]
        paths, low, high = groups.pop() if joins else ([], span.low, span.high)
        paths.append(path)
        groups.append((paths, low, max(high, span.high)))
    return groups


def _memory(value: Any) -> Any:
    """What tensors, or arrays, of one type have in common if they may overlap."""
    if has_memory(value) and value.numel():
        return value.device, value.untyped_storage().data_ptr(), value.dtype
    if not isinstance(value, np.ndarray) or not value.nbytes:
        return None
    return id(_root(value)), value.dtype


def _root(array: np.ndarray) -> np.ndarray:
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


def _span(value: Any) -> _Span:
    if isinstance(value, Tensor):
        first, strides = value.data_ptr(), [each * value.itemsize for each in value.stride()]
    else:
        first, strides = value.ctypes.data, value.strides
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, strides, strict=True)]
    low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
    return _Span(first + low, first + high + value.itemsize, first)
