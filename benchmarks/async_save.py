"""`torch.distributed.checkpoint.async_save`, at the settings that block least."""

import contextlib
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter, async_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

# Whether it copies in a thread, and whether it writes in a process. All reuse their buffers.
SETTINGS = {
    "async_save": (False, False),
    "async_save, copying in a thread": (True, False),
    "async_save, also writing in a process": (True, True),
}


class AsyncSave:
    def __init__(self, name: str, state: Callable[[], dict[str, Any]], path: Path) -> None:
        self._threaded, in_process = SETTINGS[name]
        self._state, self._path = state, path
        self._kind = AsyncCheckpointerType.PROCESS if in_process else AsyncCheckpointerType.THREAD
        self._stager = DefaultStager(StagingOptions(False, in_process, self._threaded, False))
        self._copying: Future | None = None

    def start(self) -> Callable[[], bool]:
        """Gives a function that says whether the save is done."""
        saving = async_save(
            self._state(),
            storage_writer=FileSystemWriter(self._path),
            async_stager=self._stager,
            async_checkpointer_type=self._kind,
        )
        if self._threaded:
            self._copying, saving = saving.staging_completion, saving.upload_completion
        return lambda: saving.done() and saving.result() is not None

    def before_update(self, *_: object) -> None:
        if self._copying is not None:
            self._copying.result()


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """A group of one. The writing process joins its store, which listens on loopback only."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, 1, True, master_listen_fd=listener.detach())
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), DCP_USE_PREFIX_STORE="1")
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    # That process logs every save. Its errors reach this one as exceptions.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        yield
    finally:
        for child in multiprocessing.active_children():
            child.kill()
