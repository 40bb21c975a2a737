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

from surefoot import _torch
from surefoot.errors import StorageError, SurefootError
from surefoot.folder import tiles
from surefoot.state import subclasses
from surefoot.state.tensors import (
    ARRAY_KINDS,
    DTYPE_NAMES,
    Shard,
    Stored,
    StoredArray,
    Unread,
    array_bytes,
    device_offset,
    is_distributed,
    is_wrapper,
    shard_of,
)

Tensors = dict[str, Tensor | Shard]

_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_NESTED = (dict, OrderedDict, defaultdict, list, tuple, deque)


def encode(value: Any, path: str, tensors: Tensors, *, own: str = "") -> Any:
    """The JSON form of `value`. Its tensors are added to `tensors`, named by their path.

    `own` is put before the names of whole tensors, when each process saves a value of its own.
    """

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{path}/{key_text(key)}", tensors, own=own)

    def hashed(item: Any) -> Any:
        """A key, or a member of a set."""
        found: Tensors = {}
        node = encode(item, f"{path}/key", found)
        if found:
            raise SurefootError(
                f"The state at {path!r} uses a tensor as a key, which would be another object "
                "after a resume. Use its name, or a number."
            )
        return node

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"type": "float", "text": repr(value)}
    if kind is list:
        return [inner(item, index) for index, item in enumerate(value)]
    if isinstance(value, Tensor) and value.is_sparse:
        indices, values = _torch.sparse_parts(value)
        items = [inner(indices, "indices"), inner(values, "values")]
        flags = {"shape": list(value.shape), "coalesced": value.is_coalesced()}
        return {"type": "sparse", "items": items, **flags}
    if subclasses.can_flatten(value):
        return _encode_subclass(value, path, tensors, own)
    if isinstance(value, Tensor | Shard):
        return _encode_tensor(value, path, tensors, own)
    if kind in _MAPPINGS.values():
        pairs = [[hashed(key), inner(item, key)] for key, item in value.items()]
        return {"type": kind.__name__, "items": pairs}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        node = encode(dict(value), path, tensors, own=own)
        return {**node, "type": "defaultdict", "factory": value.default_factory.__name__}
    if kind in (set, frozenset):
        # Sorted: a set's own order changes from one process to the next.
        return {"type": kind.__name__, "items": sorted(map(hashed, value), key=repr)}
    if kind in _COLLECTIONS.values():
        return {"type": kind.__name__, "items": encode(list(value), path, tensors, own=own)}
    if kind is deque:
        items = encode(list(value), path, tensors, own=own)
        return {"type": "deque", "items": items, "limit": value.maxlen}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in ARRAY_KINDS:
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


def key_text(key: Any, plain: Callable[[Any], str] = format) -> str:
    """A key as part of a name. A frozenset's own text depends on how it was filled."""
    if type(key) not in (frozenset, tuple) or not key:
        return plain(key)
    members = [key_text(each, repr) for each in key]
    if type(key) is frozenset:
        return f"frozenset({{{', '.join(sorted(members))}}})"
    return f"({', '.join(members)}{',' * (len(key) == 1)})"


def _encode_tensor(value: Tensor | Shard, path: str, tensors: Tensors, own: str) -> Any:
    whole = isinstance(value, Tensor) and not is_distributed(value)
    if value.dtype not in DTYPE_NAMES or (
        isinstance(value, Tensor)
        and (value.layout != torch.strided or value.is_meta or value.is_nested)
    ):
        raise SurefootError(
            f"The tensor at {path!r} ({value.dtype}) cannot be stored. "
            "Use a dense tensor that holds data, of a type that safetensors supports."
        )
    if whole and is_wrapper(value):
        raise SurefootError(
            f"The tensor at {path!r} is a {type(value).__qualname__}, which does not say where "
            "its data is. Give that class __tensor_flatten__ and __tensor_unflatten__."
        )
    name = own + path if whole else path
    while name in tensors:  # the keys 1 and "1" give the same path
        name += "'"
    tensors[name] = value
    node: dict[str, Any] = {"type": "tensor", "name": name}
    try:
        cuts = () if whole else shard_of(value).cuts
    except SurefootError as error:
        raise SurefootError(f"The DTensor at {path!r} cannot be stored: {error}.") from None
    if cuts:  # another type, so that a reader that knows nothing of tiles refuses it
        node |= {"type": "tiled", "cuts": list(map(list, cuts))}
    if isinstance(value, Tensor) and not value.is_cpu:
        node["device"] = value.device.type
        if offset := device_offset(value.device):
            node["device_offset"] = offset
    return node


def _encode_subclass(value: Tensor, path: str, tensors: Tensors, own: str) -> Any:
    inner, context = subclasses.flatten(value)
    found: Tensors = {}
    try:
        settings = encode(context, path, found)
    except SurefootError:
        found[path] = value
    if found:
        raise SurefootError(
            f"The tensor at {path!r} is a {type(value).__qualname__}, whose settings cannot be "
            "stored without pickle. Keep it as a parameter or buffer of a module, where it is "
            "restored in place."
        )
    return {
        "type": "subclass",
        "class": subclasses.class_name(type(value)),
        "shape": list(value.shape),
        "stride": list(value.stride()),
        "items": [encode(inner, path, tensors, own=own), settings],
    }


def _encode_numpy(value: Any, path: str, tensors: Tensors, own: str) -> Any:
    if isinstance(value, np.generic):
        text = base64.b64encode(value.tobytes()).decode()
        return {"type": "numpy_scalar", "dtype": value.dtype.str, "text": text}
    items = [_encode_tensor(array_bytes(value), path, tensors, own)]
    return {"type": "ndarray", "dtype": value.dtype.str, "shape": list(value.shape), "items": items}


def decode(node: Any, find: Callable[[str], Stored]) -> Any:
    """The value that `encode` was given, with each dense tensor and array still `Unread`."""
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
        case "tensor" | "tiled":
            device, offset = node.get("device", "cpu"), int(node.get("device_offset", 0))
            stored = replace(find(node["name"]), device=device, device_offset=offset)
            tiled = node["type"] == "tiled"
            return stored.untiled(tiles.parse(stored.shape, node["cuts"])) if tiled else stored
        case "subclass":
            shape, stride = torch.Size(node["shape"]), tuple(node["stride"])
            return subclasses.StoredSubclass(node["class"], shape, stride, *items)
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
            data, dtype = base64.b64decode(node["text"]), np.dtype(node["dtype"])
            return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()
        case "ndarray":
            return StoredArray(tuple(node["shape"]), np.dtype(node["dtype"]), items[0])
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

    def visit(leaf: Any) -> Any:
        # torch takes a Counter for a leaf.
        return Counter(map_leaves(dict(leaf), change)) if type(leaf) is Counter else change(leaf)

    return _torch.tree_map(visit, value, is_leaf=lambda item: type(item) not in _NESTED)


def materialise(value: Any) -> Any:
    """Read everything `Unread` in a decoded value, onto the device that it was saved from."""
    return map_leaves(value, lambda leaf: leaf.load() if isinstance(leaf, Unread) else leaf)
