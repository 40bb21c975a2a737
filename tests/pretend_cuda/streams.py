"""Streams and events. Kernels run at once; copies to the host are held back as long as is legal."""

import contextlib
import sys
import threading
import warnings
from pathlib import Path

import torch

from pretend_cuda.devices import COUNT, CPU, OnDevice, host, index_of, lock, relabel
from pretend_cuda.native import TORCH

waits: list[str] = []
_INSIDE = (str(Path(__file__).parent), str(TORCH))
_local = threading.local()
_sync_debug_mode = "default"


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


def _note_wait():
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    if _sync_debug_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=level)


class Copy:
    def __init__(self, target, source):
        # Raw aliases, so that the tensors' own reference counts stay as they would be.
        self.target, self.source = relabel(target, CPU), host(source)

    def read(self):
        with lock:
            if self.source is not None:
                self.values, self.source = self.source.clone(), None

    def land(self):
        with lock:
            self.read()
            if self.target is not None:
                self.target.copy_(self.values)
                self.target = self.values = None


class Stream:
    def __init__(self, device=None, priority=0, **_):
        self.device, self.copies = torch.device("cuda", index_of(device)), []
        _all_streams.append(self)

    def order(self):
        """A kernel follows on this stream, so earlier copies have read their sources."""
        for copy in self.copies:
            copy.read()

    def wait_event(self, event):
        self.copies = [c for c in (*self.copies, *event.copies) if c.target is not None]

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        _note_wait()
        copies, self.copies = self.copies, []
        for copy in copies:
            copy.land()


class Event:
    def __init__(self, *_, **__):
        self.copies, self.asked = [], 0

    def record(self, stream=None):
        self.copies = list((stream or current_stream()).copies)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Not ready at the first asking."""
        self.asked += 1
        if self.asked > 1:
            self.synchronize()
        return self.asked > 1

    def synchronize(self):
        for copy in self.copies:
            copy.land()


_all_streams: list[Stream] = []
_default_streams = [Stream(index) for index in range(COUNT)]


def default_stream(device=None):
    return _default_streams[index_of(device)]


def current_stream(device=None):
    return vars(_local).get(index_of(device)) or default_stream(device)


@contextlib.contextmanager
def on_stream(stream):
    index, before = stream.device.index, current_stream(stream.device)
    vars(_local)[index] = stream
    try:
        with OnDevice(index):
            yield
    finally:
        vars(_local)[index] = before


def synchronize(device=None):
    _note_wait()
    for stream in _all_streams:
        for copy in stream.copies if stream.device.index == index_of(device) else ():
            copy.land()
