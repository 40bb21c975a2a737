"""Watching a rank's imports, so that a restart runs the same code and draws the same numbers."""

import io
import json
import linecache
import os
import pickle
import random
import site
import sys
import sysconfig
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType, ModuleType
from typing import Any

import surefoot
from surefoot.storage.content import checksum
from surefoot.supervision import Supervisor

_WORDS = 624
"""In the state of a Mersenne twister. It gives that many, and then computes the next."""
_MOST_TWISTS = 16


def library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), *surefoot.__path__]
    return tuple(os.path.join(each, "") for each in [*folders, sysconfig.get_path("stdlib")])


class KeptCode:
    """The program's own files as the job first ran them, in a file that outlives the rank."""

    def __init__(self, descriptor: int, supervisor: Supervisor) -> None:
        self._descriptor, self._supervisor = descriptor, supervisor
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            whole, newline, _torn = file.read().rpartition(b"\n")
        os.ftruncate(descriptor, len(whole + newline))
        self._kept = {
            path: text.encode("latin-1") for path, text in map(json.loads, whole.splitlines())
        }
        self._loaded: set[str] = set()

    def install(self) -> None:
        libraries, load = library_folders(), SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            path = loader.get_filename(fullname)
            if not path.startswith(libraries) and (source := self.if_edited(path)) is not None:
                return loader.source_to_code(source, path)
            return load(loader, fullname)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

    def if_edited(self, path: str) -> bytes | None:
        """The source that the job began with, if the file now holds another."""
        # A program that loads a file twice, as with `reload`, means to see its changes.
        if path in self._loaded:
            linecache.cache.pop(path, None)
            return None
        self._loaded.add(path)
        try:
            with io.open_code(path) as file:
                now = file.read()
        except OSError:
            now = None
        kept = self._kept.get(path, now)
        if kept is None:
            return None
        self._supervisor.code[path] = checksum(kept)
        if path not in self._kept and self._supervisor.pid == os.getpid():
            line = json.dumps([path, kept.decode("latin-1")]).encode() + b"\n"
            os.pwrite(self._descriptor, line, os.fstat(self._descriptor).st_size)
        if kept == now:
            return None
        self._supervisor.edited.add(path)
        if os.environ.get("RANK") == "0":
            print(f"surefoot: {path} has changed. This job runs it as it was.", file=sys.stderr)
        # For tracebacks, and for compilers that read a function's source, such as Triton.
        linecache.cache[path] = (len(kept), None, decode_source(kept).splitlines(True), path)
        return kept


def watch_generators(stop_preloading: Callable[[list[str]], None]) -> None:
    """Find the first library whose import matters to the global generators.

    That is one which seeds them, or draws from them after the program has. A restart has to run
    that import in its place, so only the modules from before it may be preloaded.
    """
    libraries, execute = library_folders(), SourceFileLoader.exec_module
    untouched: dict[str, Any] = _states()
    busy = False

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        nonlocal busy
        on_main_thread = threading.current_thread() is threading.main_thread()
        if busy or not on_main_thread or not loader.path.startswith(libraries):
            return execute(loader, module)
        busy, before = True, _states()
        earlier = [name for name in list(sys.modules) if name != loader.name]
        try:
            return execute(loader, module)
        finally:
            busy, after = False, _states()
            for name in before:
                if before[name] == after[name]:
                    continue
                unseeded = name == "random" and before[name] == untouched[name]
                if unseeded and _follows(before[name], after[name]):
                    untouched[name] = after[name]
                else:
                    stop_preloading(earlier)

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def _states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        states["numpy"] = pickle.dumps(get_state(legacy=False))
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = generator.get_state().numpy().tobytes()
    return states


def _follows(before: Any, after: Any) -> bool:
    """Whether `random` got from one state to the other by drawing, and not by a new seed."""
    generator = random.Random()
    generator.setstate(before)
    for _ in range(_MOST_TWISTS):
        if generator.getstate()[1][:_WORDS] == after[1][:_WORDS]:
            return True
        generator.getrandbits(32 * _WORDS)
    return False
