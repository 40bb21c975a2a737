"""Host memory that holds a snapshot while training goes on. It is reused by every save."""

import threading
from collections import defaultdict

import torch
from torch import Tensor

from surefoot import _torch
from surefoot.checkpoint.snapshot import Snapshot

Pairs = list[tuple[Tensor, Tensor]]
"""Buffers, each with the live tensor that it is to hold."""

# Few, as after each a thread must win the GIL back. More than one, so that two threads can share.
_SHARES = 16


class _Share:
    """Copies that are still to be made, by whichever thread comes first. The other waits."""

    def __init__(self) -> None:
        self.pairs: Pairs = []
        self._lock = threading.Lock()

    def copy(self) -> None:
        with self._lock:
            if self.pairs:
                _copy(self.pairs)
                self.pairs.clear()


class Buffers:
    """The training thread calls `hold` and `finish_copy`, and the saving thread calls `wait`."""

    def __init__(self) -> None:
        self.copying = False
        self._buffers: dict[str, Tensor] = {}
        self._shares: list[_Share] = []
        self._copied: list[torch.cuda.Event] = []
        self._under_way: list[tuple[torch.device, torch.cuda.Event, Pairs]] = []

    def hold(self, snapshot: Snapshot, copy_later: tuple[str, ...] = ()) -> None:
        """Replace each part's data by a copy. Call `wait` before reading the copies.

        Tensors whose names start with one of `copy_later` are copied while training goes on.
        Nothing may change them before `finish_copy` is called.
        """
        self.finish_copy()
        spare, self._buffers = self._buffers, {}
        now: dict[torch.device, Pairs] = defaultdict(list)
        later: dict[torch.device, Pairs] = defaultdict(list)
        for part in snapshot.parts:
            data, buffer = part.data, spare.pop(part.key, None)
            if buffer is None or buffer.shape != data.shape or buffer.dtype != data.dtype:
                buffer = torch.empty(
                    data.shape, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda
                )
            unchanging = all(name.startswith(copy_later) for name in part.names)
            deferred = unchanging and (data.is_cpu or data.is_cuda)
            (later if deferred else now)[data.device].append((buffer, data))
            part.data = self._buffers[part.key] = buffer

        self._copied, self.copying = [], bool(later)
        for device, pairs in now.items():
            if device.type == "cuda":
                # The device waits, and not the host: no kernel may change a tensor meanwhile.
                torch.cuda.current_stream(device).wait_event(self._start_from_gpu(device, pairs))
            else:
                _copy(pairs)
        for device, pairs in later.items():
            if device.type == "cuda":
                self._under_way.append((device, self._start_from_gpu(device, pairs), pairs))
            else:
                self._shares = _in_shares(pairs)

    def finish_copy(self) -> None:
        """Make it safe to change the tensors that are copied later."""
        for share in reversed(self._shares):  # it meets the saving thread part of the way
            share.copy()
        for device, copied, _ in self._under_way:
            torch.cuda.current_stream(device).wait_event(copied)
        self._shares, self._under_way, self.copying = [], [], False

    def wait(self) -> None:
        for share in self._shares:
            share.copy()
        for event in self._copied:
            event.synchronize()

    def _start_from_gpu(self, device: torch.device, pairs: Pairs) -> torch.cuda.Event:
        side = torch.cuda.Stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            for buffer, data in pairs:
                buffer.copy_(data, non_blocking=True)
        # Blocking: the saving thread sleeps on it, and does not spin on a core.
        self._copied.append(side.record_event(torch.cuda.Event(blocking=True)))
        return self._copied[-1]


def _in_shares(pairs: Pairs) -> list[_Share]:
    total, done = sum(buffer.nbytes for buffer, _ in pairs), 0
    shares: dict[int, _Share] = defaultdict(_Share)
    for pair in pairs:
        shares[done * _SHARES // total].pairs.append(pair)
        done += pair[0].nbytes
    return list(shares.values())


def _copy(pairs: Pairs) -> None:
    _torch.copy_each([buffer for buffer, _ in pairs], [data for _, data in pairs])
