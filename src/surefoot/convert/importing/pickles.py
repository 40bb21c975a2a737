"""Reading a pickle without giving it one real class or function to call.

Every name in the file stands for a recorder, which only notes what it is asked to do. `Builder`
then makes tensors, NumPy values and plain containers from the notes, by its own code.
"""

import math
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_STORAGES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16},
    **{"BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16},
    **{"Char": torch.int8, "Byte": torch.uint8, "Untyped": torch.uint8, "Bool": torch.bool},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}
# Safety does not rest on these lists, as nothing is ever called. A file that names one of these
# was made to attack its reader, and its owner should hear so rather than train on it.
_HOSTILE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "shutil", "socket", "runpy", "pty"}
_HOSTILE_NAMES = {"eval", "exec", "compile", "open", "__import__"}
_LARGEST_EXPANSION = 1 << 26


class Hostile(Exception):
    """The pickle names a function that no checkpoint needs."""


@dataclass(eq=False)
class Foreign:
    """An object of a class that is not imported, with the plain data that it held."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None


@dataclass(frozen=True)
class Storage:
    """A reference to bytes that lie outside the pickle."""

    key: str
    dtype: torch.dtype
    elements: int


class _Recorder:
    name = ""
    args: tuple[Any, ...]
    state: Any
    pairs: list[tuple[Any, Any]]
    members: list[Any]

    def __new__(cls, *args: Any, **_: Any) -> "_Recorder":
        self = super().__new__(cls)
        self.args, self.state, self.pairs, self.members = args, None, [], []
        return self

    def __call__(self, *args: Any) -> "_Recorder":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


class Notes(pickle._Unpickler):
    """`load()` gives plain values, recorders and `Storage`s.

    It is Python's unpickler, not the C one, which takes gigabytes for one damaged memo index.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        module = {"__builtin__": "builtins", "_io": "io"}.get(module, module)
        if module.partition(".")[0] in _HOSTILE_MODULES or (
            module in ("builtins", "io") and name in _HOSTILE_NAMES
        ):
            raise Hostile(f"{module}.{name}")
        module = module.replace("numpy._core", "numpy.core")
        return type("Recorder", (_Recorder,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":
            return pid[1]
        _, kind, key, _, elements, *view = pid
        dtype = _STORAGES.get(kind.name.rpartition(".")[2].removesuffix("Storage"))
        if dtype is None or any(view):
            raise ValueError(f"it holds a {kind.name}, which surefoot cannot read")
        return self.storages.setdefault(str(key), Storage(str(key), dtype, int(elements)))


class Builder:
    """Turns notes into values. `read` gives a storage's bytes as a tensor of its own."""

    def __init__(self, read: Callable[[Storage], Tensor]) -> None:
        self._read = read
        self._built: dict[int, Any] = {}

    def build(self, note: Any) -> Any:
        if isinstance(note, type) and issubclass(note, _Recorder):
            return _DTYPES.get(note.name) or Foreign(note.name)
        if not isinstance(note, dict | list | tuple | set | frozenset | _Recorder | Storage):
            return note
        if id(note) not in self._built:
            self._built[id(note)] = Foreign("a reference to itself")
            self._built[id(note)] = self._build(note)
        return self._built[id(note)]

    def _build(self, note: Any) -> Any:
        if isinstance(note, Storage):
            return self._read(note)
        if isinstance(note, dict):
            return {self.build(key): self.build(value) for key, value in note.items()}
        if not isinstance(note, _Recorder):
            return type(note)(map(self.build, note))
        args, state = tuple(map(self.build, note.args)), self.build(note.state)
        pairs = {self.build(key): self.build(value) for key, value in note.pairs}
        if note.name in ("collections.OrderedDict", "builtins.dict"):
            return {**dict(*args), **pairs}
        if pairs or note.name == "collections.defaultdict":
            return pairs
        if note.members:
            return list(map(self.build, note.members))
        return _value(note.name, args, state)


def _value(name: str, args: tuple[Any, ...], state: Any) -> Any:
    match name, args:
        case "torch._utils._rebuild_tensor", (data, offset, shape, strides):
            return _tensor(data, offset, shape, strides)
        case "torch._utils._rebuild_tensor_v2", (data, offset, shape, strides, _, _, *flags):
            return _tensor(data, offset, shape, strides, *flags)
        case "torch._utils._rebuild_tensor_v3", (data, offset, shape, strides, _, _, dtype, *flags):
            return _tensor(data.view(dtype), offset, shape, strides, *flags)
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", _:
            return args[0]
        case "torch._tensor._rebuild_from_type_v2", (Foreign(inner), _, inner_args, _):
            return _value(inner, inner_args, None)
        case "torch.Size", (sizes,):
            return tuple(sizes)
        case "collections.Counter", (counts,):
            return Counter(counts)
        case "builtins.set" | "builtins.frozenset", (members,):
            return set(members)
        case "_codecs.encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "numpy.core.multiarray.scalar", (dtype, bytes(data)) if _numeric(dtype):
            return np.frombuffer(data, _numeric(dtype))[0].item()
        case "numpy.core.multiarray._reconstruct", _:
            *_, shape, dtype, fortran, data = state
            if _numeric(dtype) and isinstance(data, bytes):
                order: Any = "F" if fortran else "C"
                return np.frombuffer(data, _numeric(dtype)).reshape(shape, order=order).copy()
    return Foreign(name, args, state)


def _tensor(data: Tensor, offset: int, shape: Any, strides: Any, flags: Any = None) -> Tensor:
    if math.prod(shape) > max(data.numel(), _LARGEST_EXPANSION):
        raise ValueError(f"a tensor claims the shape {list(shape)}, far more than its data")
    tensor = data.as_strided(shape, strides, offset)  # torch checks this against the bytes
    if flags and flags.get("conj"):
        tensor = tensor.conj().resolve_conj()
    return -tensor if flags and flags.get("neg") else tensor


def _numeric(dtype: Any) -> str | None:
    """NumPy's code for a recorded type of numbers. Arrays of objects stay foreign."""
    match dtype:
        case Foreign("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_)):
            return order + code if code[0] in "biuf" and code[1:].isdecimal() else None
    return None
