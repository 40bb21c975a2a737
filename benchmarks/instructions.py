"""Instructions in a step, by valgrind's callgrind, for differences that time cannot resolve.

They repeat whatever else the machine does. They leave out the kernel, and they count cold Python
and a tight loop alike, so a difference in time is larger than the one here.

`python -m benchmarks.instructions FOLDER KIND NAME...` is the process that valgrind runs.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import loops, peers, workloads
from benchmarks.figures import Figure, ratio
from benchmarks.harness import Setup, in_fork

# The workload, the steps to warm up on two samples each, and the steps to count.
_KINDS = {
    "MLP": (partial(workloads.mlp, by_sample=True), 256, 256),
    "lm": (workloads.lm, 2, 1),  # a step takes over a minute here
}
_TRAINS: dict[str, Callable[..., None]] = {
    "plain loop": loops.plain,
    "plain loop again": loops.plain,
    "Run": loops.run,
    "Trainer": loops.trainer,
    "Ignite": peers.ignite,  # the fastest peer
}
_TARGETS = {"MLP": {"Run": 1.05, "Trainer": 1.15}, "lm": {"Run": 1.01, "Trainer": 1.01}}


class _Done(BaseException):
    pass


def measure(setup: Setup) -> list[Figure]:
    if not (shutil.which("valgrind") and torch._C._valgrind_supported_platform()):
        print("Counting instructions needs valgrind, from your system's packages.", flush=True)
        return []
    names = [name for name in _TRAINS if name != "Ignite" or setup.has_peer("ignite")]
    with ThreadPoolExecutor() as pool:
        folders = [setup.new_folder() for _ in _KINDS]
        counts = list(pool.map(_counts, folders, _KINDS, [names, ["plain loop", "Run", "Trainer"]]))
    figures = []
    for kind, count in zip(_KINDS, counts, strict=True):
        plain = count.pop("plain loop")
        figures.append(Figure(f"{kind}: plain loop", [plain / 1e6], " million"))
        for name, ours in count.items():
            figures.append(ratio(f"{kind}: {name}", [ours], [plain], _TARGETS[kind].get(name)))
    return figures


def _counts(folder: Path, kind: str, names: list[str]) -> dict[str, float]:
    valgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", "--collect-atstart=no"]
    valgrind += [f"--callgrind-out-file={folder}/%p.out", f"--vgdb-prefix={folder}/vgdb"]
    command = [*valgrind, sys.executable, "-m", __name__, str(folder), kind, *names]
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    counts = {}
    for name, pid in zip(names, done.stdout.split(), strict=True):
        (total,) = re.findall(r"^totals: (\d+)", (folder / f"{pid}.out.1").read_text(), re.M)
        counts[name] = int(total) / _KINDS[kind][2]
    return counts


def _count(folder: Path, kind: str, workload: workloads.Workload, name: str) -> int:
    """Train, count some steps into a file that is named by the process id, and return that."""
    _, warm_up, steps = _KINDS[kind]
    done = 0

    def loss(model: nn.Module, batch: Any) -> Tensor:
        nonlocal done
        if done == warm_up:
            torch._C._valgrind_toggle()
        if done == warm_up + steps:
            torch._C._valgrind_toggle_and_dump_stats()
            raise _Done
        done += 1
        return workload.loss(model, batch if done > warm_up else [part[:2] for part in batch])

    try:
        _TRAINS[name](replace(workload, loss=loss), folder / name)
    except _Done:
        return os.getpid()
    raise AssertionError("these loops do not end")


def _main(folder: Path, kind: str, names: list[str]) -> None:
    import torch._dynamo  # noqa: F401

    workload = _KINDS[kind][0]()
    if "Ignite" in names:
        peers.preload("ignite")
    # Only now, as importing torch would take minutes under it.
    switch = [
        "vgdb",
        f"--vgdb-prefix={folder}/vgdb",
        f"--pid={os.getpid()}",
        "instrumentation",
        "on",
    ]
    with subprocess.Popen(switch, stdout=subprocess.DEVNULL) as vgdb:
        while vgdb.poll() is None:  # valgrind answers only while it runs code
            pass
    for name in names:
        print(in_fork(_count, folder, kind, workload, name), flush=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
