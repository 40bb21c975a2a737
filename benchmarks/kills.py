"""Steps kept an hour on the lm transformer, when the process is killed every 30 seconds.

`python -m benchmarks.kills NAME FOLDER CORE` is one life of one contestant.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.metadata import Distribution, PackageNotFoundError
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue

import torch

import surefoot
from benchmarks import loops, peers, workloads
from benchmarks.figures import Figure
from benchmarks.harness import Setup, pin

# About the best interval for a save of 30 ms and a failure every 30 s, by Young and Daly's rule.
_SAVE_EVERY = 50
_OURS = {"Trainer": loops.trainer, "Run": loops.run}
_PEERS = {"Lightning": peers.lightning, "Hugging Face Trainer": peers.hugging_face}
# The peers import these if they are installed, which would slow each start for nothing.
_UNUSED = ("datasets", "deepspeed", "matplotlib", "mlflow", "peft", "scipy", "sklearn", "wandb")


def measure(setup: Setup) -> list[Figure]:
    lives, seconds = setup.size((4, 30), (2, 15))
    others = [n for n, module, _ in peers.ALL if n in _PEERS and setup.has_peer(module)]
    # They run side by side, each on a core of its own. With two, each of ours has a peer beside it.
    names = sorted([*_OURS, *others], key=["Trainer", "Lightning", "Run", *_PEERS].index)
    cores: SimpleQueue[int] = SimpleQueue()
    for core in range(len(os.sched_getaffinity(0))):
        cores.put(core)

    def compete(name: str) -> Figure:
        core, folder, kept = cores.get(), setup.new_folder(), [0]
        try:
            for _ in range(lives):
                _live(name, folder, core, seconds)
                ours = name in _OURS and (folder / "run/run.json").exists()
                step = ours and surefoot.status(folder / "run")["step"]
                kept.append(step or peers.newest_checkpoint(folder)[0])
        finally:
            cores.put(core)
        return Figure(name, [(b - a) * 3600 / seconds for a, b in pairwise(kept)], " steps/h")

    with ThreadPoolExecutor(cores.qsize()) as pool:
        return list(pool.map(compete, names))


def _live(name: str, folder: Path, core: int, seconds: float) -> None:
    command = [sys.executable, "-m", "benchmarks.kills", name, str(folder), str(core)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:  # which has sent SIGKILL
        return
    raise RuntimeError(f"{name} ended before its kill:\n{done.stderr}")


def _hide(packages: tuple[str, ...]) -> None:
    """Make these look as if they were not installed, both to import and by their metadata."""
    sys.modules.update(dict.fromkeys(packages))
    find = Distribution.from_name

    def from_name(name: str) -> Distribution:
        if name in packages:
            raise PackageNotFoundError(name)
        return find(name)

    Distribution.from_name = from_name


if __name__ == "__main__":
    pin(int(sys.argv[3]))
    _hide((*_UNUSED, "transformers") if sys.argv[1] == "Lightning" else _UNUSED)
    fused = partial(torch.optim.AdamW, lr=workloads.LR, fused=True)
    train = (_OURS | _PEERS)[sys.argv[1]]
    train(replace(workloads.lm(), optimizer=fused), Path(sys.argv[2]), save_every=_SAVE_EVERY)
