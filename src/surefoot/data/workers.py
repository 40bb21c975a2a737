"""Worker processes that load ahead of training.

They are not DataLoader's, which die of the SIGTERM that asks a job to finish its step, outlive a
killed parent by seconds, and cannot be told an epoch or a stream's state.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import queue
import re
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import util
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol, TypeVar

import torch

from surefoot import _torch
from surefoot.data.nested import pinned
from surefoot.data.seeds import Purpose, derive, reseed
from surefoot.data.source import set_epoch
from surefoot.errors import TrainingError
from surefoot.lifetime import die_with_parent
from surefoot.supervision import supervisor

T = TypeVar("T")

# A scheduler or a terminal sends these to the whole process group. The main process answers by
# finishing its step, for which it may still need a batch.
_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
_SHM_FAILURE = re.compile(r"</torch_[0-9a-f_]+>.*(No space left|Cannot allocate)")
_SMALL_SHM = (
    "Workers hand their batches over in /dev/shm, which is likely too small: Docker gives it "
    "64 MB. Enlarge it (docker run --shm-size=8g, or on Kubernetes an emptyDir with medium: "
    "Memory), or load with workers=0."
)
_INLINE_BYTES = 256 * 1024
"""Sharing a tensor takes a socket handshake, which costs more than copying this many bytes."""


class Handler(Protocol):
    """Answers requests, which are tuples that start with their epoch."""

    dataset: Any

    def __call__(self, request: Any) -> Any: ...


@dataclass(frozen=True)
class Crew:
    """How many workers to start, and how."""

    count: int = 0
    persistent: bool = False
    prefetch: int = 2
    """Requests that each worker may be ahead by."""
    init_fn: Callable[[int], None] | None = None
    context: Any = None
    timeout_seconds: float | None = None
    pin_memory: bool = False
    """Pin the answers as they arrive, in threads, so that no step waits for that copy."""


class Workers:
    """Processes that each hold a copy of a handler, and answer their requests in order."""

    def __init__(self, handler: Handler, crew: Crew, seed: int, rank: int, epoch: int) -> None:
        self._crew = crew
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._pinners: list[_Pinner] = []
        # At exit, multiprocessing sends its children SIGTERM and waits. This runs before that.
        owned = self._processes, self._pipes, self._pinners
        self.close = util.Finalize(self, _end, owned, exitpriority=10)
        # Made here, the folder for shared tensors is inherited and removed at exit. A killed
        # worker would leave its own behind.
        folder = util.get_temp_dir()
        if above := supervisor():
            above.send({"litter": folder})  # and so would this process
        context = crew.context or _default_context()
        on_main_thread = threading.current_thread() is threading.main_thread()
        with _stop_signals_held():
            for number in range(crew.count):
                ours, theirs = context.Pipe()
                place = _Place(number, crew.count, seed, rank, epoch, on_main_thread)
                process = context.Process(
                    target=_serve, args=(theirs, handler, crew.init_fn, place), daemon=True
                )
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
        if crew.pin_memory:
            self._pinners += map(_Pinner, self._pipes, self._processes)

    def submit(self, worker: int, request: Any) -> None:
        # If the worker is dead, `receive` says so when its answer is due.
        with contextlib.suppress(ConnectionError):
            self._pipes[worker].send_bytes(pickle.dumps(request))

    def receive(self, worker: int) -> Any:
        pipe, process = self._pipes[worker], self._processes[worker]
        seconds = self._crew.timeout_seconds
        try:
            if self._pinners:
                answer, error = self._pinners[worker].take(seconds)
            else:
                answer, error = _read(pipe, process, seconds)
        except queue.Empty:
            raise _lost(
                f"Data worker {worker} gave no batch in {seconds} seconds. "
                "Raise the DataLoader's timeout, or load without workers to see where it hangs."
            ) from None
        except (EOFError, OSError) as broken:
            process.join(1)
            if process.exitcode is None:
                raise
            if process.exitcode == -signal.SIGBUS:
                raise _lost(f"Data worker {worker} died of SIGBUS. {_SMALL_SHM}") from broken
            raise _lost(
                f"Data worker {worker} died with status {process.exitcode} (-9 usually means "
                "that memory ran out). Use fewer workers, or none to see the cause."
            ) from broken
        if error is not None:
            raise error
        return answer

    def answers(self, work: Iterable[tuple[T, Any]]) -> Generator[tuple[T, Any], None, None]:
        """For each (label, request), the label and the answer, in order."""
        waiting: deque[tuple[T, int]] = deque()
        for turn, (label, request) in enumerate(work):
            self.submit(turn % self._crew.count, request)
            waiting.append((label, turn % self._crew.count))
            if len(waiting) > self._crew.count * self._crew.prefetch:
                label, worker = waiting.popleft()
                yield label, self.receive(worker)
        for label, worker in waiting:
            yield label, self.receive(worker)


def _read(pipe: Connection, process: Any, seconds: float | None) -> tuple[Any, Exception | None]:
    ready = wait([pipe, process.sentinel], seconds)
    if pipe not in ready:
        raise EOFError if ready else queue.Empty
    return pickle.loads(pipe.recv_bytes())  # noqa: S301 (from our own child)


class _Pinner(threading.Thread):
    """Reads one worker's answers and pins them. It ends with that worker."""

    def __init__(self, pipe: Connection, process: Any) -> None:
        super().__init__(name="surefoot-pinning", daemon=True)
        self._pipe, self._process = pipe, process
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
        self.start()

    def run(self) -> None:
        try:
            if self._gpu is not None:
                torch.cuda.set_device(self._gpu)  # a new thread is on GPU 0
            while True:
                answer, error = _read(self._pipe, self._process, None)
                self._answers.put((pinned(answer), error))
        except Exception as failure:
            self._answers.put(failure)

    def take(self, seconds: float | None) -> tuple[Any, Exception | None]:
        taken = self._answers.get(timeout=seconds)
        if isinstance(taken, Exception):
            self._answers.put(taken)  # nothing follows it
            raise taken
        return taken


def _lost(message: str) -> TrainingError:
    """The error for a worker that is gone. Under a supervisor, it leads to a restart."""
    if above := supervisor():
        above.lost_a_worker = True
    return TrainingError(message)


def _default_context() -> Any:
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(method or ("fork" if sys.platform == "linux" else "spawn"))


@contextlib.contextmanager
def _stop_signals_held() -> Iterator[None]:
    """Children inherit the mask, which covers the moment before they can ignore the signals."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end(processes: list[Any], pipes: list[Connection], pinners: list[_Pinner]) -> None:
    for process in processes:
        process.kill()
    for pinner in pinners:
        if pinner is not threading.current_thread():  # where the garbage collector may run this
            pinner.join()
    for process, pipe in zip(processes, pipes, strict=True):
        process.join()
        process.close()
        pipe.close()


@dataclass(frozen=True)
class _Place:
    """What a worker knows about itself."""

    number: int
    count: int
    seed: int
    rank: int
    epoch: int
    from_main_thread: bool

    def announce(self, dataset: Any, epoch: int) -> None:
        """Make `torch.utils.data.get_worker_info` work, with a new seed for each epoch."""
        index = self.rank * self.count + self.number
        seed = derive(self.seed, epoch, index, Purpose.WORKER) >> 1
        _torch.set_worker_info(self.number, self.count, seed, dataset)
        reseed(self.seed, epoch, index, Purpose.WORKER)


def _serve(
    pipe: Connection, handler: Handler, init_fn: Callable[[int], None] | None, place: _Place
) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Under a fork server, only the sentinel tells of the training process's end.
    die_with_parent(os.getppid(), by_kernel=place.from_main_thread, sentinels=[parent.sentinel])
    torch.set_num_threads(1)

    # A thread sends, so that a full pipe neither stops the loading nor blocks new requests.
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_send_all, args=(outbox, pipe), daemon=True).start()
    epoch = place.epoch
    place.announce(handler.dataset, epoch)
    while True:
        try:
            request = pickle.loads(pipe.recv_bytes())  # noqa: S301 (from our own parent)
        except (EOFError, OSError):
            return
        try:
            if init_fn is not None:
                init_fn(place.number)
                init_fn = None
            if request[0] != epoch:
                epoch = request[0]
                place.announce(handler.dataset, epoch)
                set_epoch(handler.dataset, place.seed, epoch)
            outbox.put(pack((handler(request), None)))
        except Exception as error:
            outbox.put(pack((None, _portable(error, place.number))))


def _send_all(outbox: "queue.SimpleQueue[bytes]", pipe: Connection) -> None:
    with contextlib.suppress(OSError):
        while True:
            pipe.send_bytes(outbox.get())


def _portable(error: Exception, worker: int) -> Exception:
    """The error with its traceback as a note, in a form that the main process can rebuild."""
    if _SHM_FAILURE.search(str(error)):
        return TrainingError(f"A batch does not fit in shared memory. {_SMALL_SHM}")
    note = f"In data worker {worker}:\n{''.join(traceback.format_exception(error))}"
    try:
        error = pickle.loads(pickle.dumps(error))  # noqa: S301 (made on this line)
    except Exception:
        error = TrainingError(f"Loading a batch failed: {error!r}")
    error.add_note(note)
    return error


def pack(value: Any) -> bytes:
    """A pickle that holds small tensors itself, and refers to large ones in shared memory."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is torch.Tensor
            and value.is_cpu
            and value.layout is torch.strided
            and not (value.is_nested or value.is_quantized or value.requires_grad)
            and not (value.is_conj() or value.is_neg())
            and value.is_contiguous()
            and 0 < value.nbytes <= _INLINE_BYTES
        ):
            content = value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
            return _rebuild, (bytearray(content.data), value.dtype, tuple(value.shape))
        return NotImplemented


def _rebuild(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The clone has torch's alignment, on which the bits of a matrix product can depend.
    return torch.frombuffer(content, dtype=dtype).view(shape).clone()
