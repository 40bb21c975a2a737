"""Nested Python values as strict JSON plus named tensors. Nothing is pickled."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.checkpoint.tensors import DTYPE_NAMES, Shard, Stored, is_distributed, raw
from surefoot.errors import StorageError, SurefootError

Tensors = dict[str, Tensor | Shard]

_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def encode(value: Any, path: str, tensors: Tensors, *, own: str = "") -> Any:
    """The JSON form of `value`. Its tensors are added to `tensors`, named by their path.

    `own` is put before the names of whole tensors, when each process saves a value of its own.
    """

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{path}/{key}", tensors, own=own)

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"type": "float", "text": repr(value)}
    if kind is list:
        return [inner(item, index) for index, item in enumerate(value)]
    if isinstance(value, Tensor) and value.is_sparse:
        items = [inner(value._indices(), "indices"), inner(value._values(), "values")]
        flags = {"shape": list(value.shape), "coalesced": value.is_coalesced()}
        return {"type": "sparse", "items": items, **flags}
    if isinstance(value, Tensor | Shard):
        return _encode_tensor(value, path, tensors, own)
    if kind in _MAPPINGS.values():
        pairs = [[inner(key, "key"), inner(item, key)] for key, item in value.items()]
        return {"type": kind.__name__, "items": pairs}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        node = encode(dict(value), path, tensors, own=own)
        return {**node, "type": "defaultdict", "factory": value.default_factory.__name__}
    if kind in _COLLECTIONS.values():
        return {"type": kind.__name__, "items": encode(list(value), path, tensors, own=own)}
    if kind is deque:
        items = encode(list(value), path, tensors, own=own)
        return {"type": "deque", "items": items, "limit": value.maxlen}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        return _encode_numpy(value, path, tensors, own)
    if kind is bytes:
        return {"type": "bytes", "text": base64.b64encode(value).decode()}
    if kind is range:
        return {"type": "range", "items": [value.start, value.stop, value.step]}
    if kind in (complex, torch.dtype, torch.device):
        return {"type": kind.__name__, "text": str(value)}
    if isinstance(value, PurePath):
        return {"type": "path", "text": str(value)}
    raise SurefootError(
        f"The state at {path!r} is a {kind.__qualname__}, which cannot be stored without pickle. "
        "Use tensors, NumPy arrays, numbers, text, lists and dicts, or give the object "
        "state_dict() and load_state_dict() methods that do."
    )


def _encode_tensor(value: Tensor | Shard, path: str, tensors: Tensors, own: str) -> Any:
    whole = isinstance(value, Tensor) and not is_distributed(value)
    if value.dtype not in DTYPE_NAMES or (
        isinstance(value, Tensor) and (value.layout != torch.strided or value.is_meta)
    ):
        raise SurefootError(
            f"The tensor at {path!r} ({value.dtype}) cannot be stored. "
            "Use a dense tensor that holds data, of a type that safetensors supports."
        )
    name = own + path if whole else path
    while name in tensors:  # the keys 1 and "1" give the same path
        name += "'"
    tensors[name] = value
    if isinstance(value, Tensor) and not value.is_cpu:
        return {"type": "tensor", "name": name, "device": value.device.type}
    return {"type": "tensor", "name": name}


def _encode_numpy(value: Any, path: str, tensors: Tensors, own: str) -> Any:
    if isinstance(value, np.generic):
        text = base64.b64encode(value.tobytes()).decode()
        return {"type": "numpy_scalar", "dtype": value.dtype.str, "text": text}
    data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
    items = [_encode_tensor(data, path, tensors, own)]
    return {"type": "ndarray", "dtype": value.dtype.str, "shape": list(value.shape), "items": items}


def decode(node: Any, find: Callable[[str], Stored]) -> Any:
    """The value that `encode` was given, with each dense tensor still unread, as a `Stored`."""
    if isinstance(node, list):
        return [decode(item, find) for item in node]
    if not isinstance(node, dict):
        return node
    try:
        return _decode_tagged(node, decode(node.get("items"), find), find)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise StorageError(
            f"A checkpoint holds a malformed value of type {node.get('type')!r} ({error!r}). "
            "If a newer surefoot wrote it, upgrade."
        ) from error


def _decode_tagged(node: dict[str, Any], items: Any, find: Callable[[str], Stored]) -> Any:
    match node["type"]:
        case "tensor":
            return replace(find(node["name"]), device=node.get("device", "cpu"))
        case kind if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(items))
        case kind if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](items)
        case "defaultdict":
            return defaultdict(_FACTORIES[node["factory"]], items)
        case "deque":
            return deque(items, node["limit"])
        case "range":
            return range(*items)
        case "float":
            return float(node["text"])
        case "complex":
            return complex(node["text"])
        case "bytes":
            return base64.b64decode(node["text"])
        case "path":
            return Path(node["text"])
        case "device":
            return torch.device(node["text"])
        case "dtype":
            dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
            return {str(dtype): dtype for dtype in dtypes}[node["text"]]
        case "numpy_scalar":
            return np.frombuffer(base64.b64decode(node["text"]), node["dtype"])[0]
        case "ndarray":
            return np.frombuffer(raw(items[0].read()), node["dtype"]).reshape(node["shape"]).copy()
        case "sparse":
            indices, values = materialise(items)
            return torch.sparse_coo_tensor(
                indices,
                values,
                node["shape"],
                is_coalesced=node["coalesced"],
                check_invariants=True,
            )
    raise ValueError("unknown type")


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `change` applied to everything else."""
    kind = type(value)
    if kind in (dict, OrderedDict, Counter, defaultdict):
        copy = value.copy()
        for key, item in value.items():
            copy[key] = map_leaves(item, change)
        return copy
    if kind in (list, tuple):
        return kind(map_leaves(item, change) for item in value)
    if kind is deque:
        return deque((map_leaves(item, change) for item in value), value.maxlen)
    return change(value)


def materialise(value: Any) -> Any:
    """Read every `Stored` in a decoded value, onto the kind of device that it was saved from."""

    def read(leaf: Any) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        accelerator = None if leaf.device == "cpu" else torch.accelerator.current_accelerator(True)
        return leaf.read() if accelerator is None else leaf.read().to(accelerator)

    return map_leaves(value, read)
