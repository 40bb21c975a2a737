"""This peer's copy of what all peers share: the model, the optimizers and their schedules."""

import json
import math
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.checkpoint.snapshot import take
from surefoot.checkpoint.writer import NonFinite
from surefoot.errors import SurefootError
from surefoot.state.state import State
from surefoot.state.tensors import DTYPE_NAMES, DTYPES, held, is_finite, plain, raw
from surefoot.state.tree import decode, encode
from surefoot.storage.content import checksum

_ALIGNMENT = 16
_SKETCH_SIZE = 512


class Unusable(Exception):
    """A state from another peer that must not be applied."""


class Replica:
    def __init__(
        self, entries: Mapping[str, Any], trained: Sequence[nn.Parameter], exempt: Collection[str]
    ) -> None:
        """`exempt` names tensors that were not finite at step 0, such as a mask of -inf."""
        self.state = State(entries)
        self.parameters = list(trained)
        self.step = 0
        self.sound = False
        """False from a fault until the backup is in place. Nothing is served meanwhile."""
        self.is_outlier = False
        """Whether its last gradient was left out. Its buffers then follow data that is suspect."""
        self.lock = threading.Lock()
        """Held while the state changes, as another thread serves it."""
        self._model: nn.Module = entries["model"]
        self._exempt = set(exempt)

    def buffers(self) -> list[Tensor]:
        """Saved buffers that can be averaged, such as BatchNorm's statistics."""
        saved = {f"model/{key}" for key in self._model.state_dict()} - self._exempt
        named = self._model.named_buffers()
        return [each for key, each in named if f"model/{key}" in saved and each.is_floating_point()]

    def check(self, step: int) -> None:
        if name := next(take(self.state, 0).non_finite(self._exempt), None):
            self.sound = False
            raise NonFinite(step, name)

    def sketch(self) -> bytes:
        """Evenly spread weights, by which peers tell whether they have drifted apart."""
        stride = math.ceil(sum(p.numel() for p in self.parameters) / _SKETCH_SIZE)
        picked, first = [], 0
        for parameter in self.parameters:
            picked.append(parameter.detach().reshape(-1)[first::stride].float().cpu())
            first = (first - parameter.numel()) % stride
        return bytes(raw(torch.cat(picked).nan_to_num(0, 0, 0)))

    def pack(self) -> tuple[str, Tensor]:
        """A header and the bytes of all tensors, copied at one moment and known to be finite."""
        with self.lock:
            if not self.sound:
                raise Unusable("This peer is recovering.")
            tensors: dict[str, Any] = {}
            captured = self.state.capture().items()
            trees = {name: encode(value, name, tensors) for name, value in captured}
            layout = {name: [DTYPE_NAMES[t.dtype], list(t.shape)] for name, t in tensors.items()}
            size = sum(_padded(tensor.nbytes) for tensor in tensors.values())
            data = torch.zeros(size, dtype=torch.uint8, device="cpu").share_memory_()
            copies = _views(data, layout)
            for name, copy in copies.items():
                copy.copy_(plain(tensors[name].detach()))
            header = {"step": self.step, "trees": trees, "layout": layout}
            header["outlier"] = self.is_outlier
        self._refuse_non_finite(copies)
        return json.dumps({**header, "checksum": checksum(raw(data))}), data

    def adopt(self, header_text: Any, data: Tensor, *, at_least: int) -> None:
        """Take another peer's state: all of it, or nothing."""
        try:
            header = json.loads(header_text)
            if header["checksum"] != checksum(raw(data)):
                raise Unusable("it is incomplete")
            step = header["step"]
            if type(step) is not int or not at_least <= step < 2**40:
                raise Unusable(f"it is from step {step!r}")
            tensors = _views(data, header["layout"])
            self._refuse_non_finite(tensors)
            saved = {
                name: decode(header["trees"][name], lambda key: held(tensors[key]))
                for name in self.state.entries
            }
            if any(self.state.differences(name, value) for name, value in saved.items()):
                raise Unusable("it does not fit this model")
        except (LookupError, TypeError, ValueError, RuntimeError, SurefootError) as error:
            raise Unusable("it is malformed") from error
        with self.lock:
            own = [each.clone() for each in self.buffers()] if header.get("outlier") else []
            self.state.restore(saved)
            for buffer, kept in zip(self.buffers(), own, strict=False):
                buffer.copy_(kept)
            self.step = step

    def _refuse_non_finite(self, tensors: Mapping[str, Tensor]) -> None:
        if not all(name in self._exempt or is_finite(each) for name, each in tensors.items()):
            raise Unusable("it is not finite")


def pieces(flat: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor, with its place in a flat one."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return ((tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True))


def drift(sketches: Sequence[Any]) -> float:
    """The largest distance of a sketch from their mean, over the mean's length."""
    if not all(isinstance(each, bytes) for each in sketches) or len(set(map(len, sketches))) > 1:
        return math.inf
    # Sorted, so that every member rounds alike and comes to the same decision.
    rows = [torch.frombuffer(bytearray(each), dtype=torch.float32) for each in sorted(sketches)]
    stacked = torch.stack(rows).double()
    mean = stacked.mean(0)
    return float((stacked - mean).norm(dim=1).max() / mean.norm().clamp(min=1e-12))


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _views(data: Tensor, layout: Mapping[str, Any]) -> dict[str, Tensor]:
    views, start = {}, 0
    for name, (dtype, shape) in dict(layout).items():
        size = math.prod(shape) * DTYPES[dtype].itemsize
        views[name] = data[start : start + size].view(DTYPES[dtype]).view(shape)
        start += _padded(size)
    return views
