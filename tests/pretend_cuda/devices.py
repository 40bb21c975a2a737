"""The devices: which is current, their generators, and whether this process may use them."""

import contextlib
import os
import threading

import torch

from pretend_cuda.native import library

COUNT, CPU = 8, torch.device("cpu")
relabel = torch.ops.pretend.relabel.default
generators = tuple(torch.Generator() for _ in range(COUNT))
lock = threading.RLock()
_started_in = None


def count():
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else COUNT


def is_started():
    return _started_in == os.getpid()


def in_bad_fork():
    return _started_in not in (None, os.getpid())


def start():
    global _started_in
    if in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if not count():
        raise RuntimeError("No CUDA GPUs are available")
    _started_in, torch.cuda._initialized = os.getpid(), True


def host(tensor):
    """The same memory as a CPU tensor."""
    return relabel(tensor, CPU) if tensor.is_cuda else tensor


def index_of(device=None):
    if not isinstance(device, int | None):
        device = torch.device(device).index
    return library.get_device() if device is None else device


class OnDevice:
    def __init__(self, device):
        self.idx = index_of(device)

    def __enter__(self):
        self._before = library.get_device()
        library.set_device(self.idx)

    def __exit__(self, *error):
        library.set_device(self._before)


@contextlib.contextmanager
def drawing_from(generator):
    with lock:
        before = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(before)
