"""Steps kept an hour on the lm transformer, when the process is killed about every 30 seconds.

`python -m benchmarks.kills NAME FOLDER CORE` is one life of one contestant.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Lock

import torch

import surefoot
from benchmarks import loops, peers, workloads
from benchmarks.figures import Figure, ratio
from benchmarks.harness import Setup, pin

# Near the best for every contestant by Young and Daly's rule, as their saves cost 10 to 25 ms.
_SAVE_EVERY = 25
_OURS = {
    "Trainer": partial(loops.trainer, save_every=_SAVE_EVERY),
    "Run": partial(loops.run, save_every=_SAVE_EVERY),
    'Trainer, save_every="auto"': partial(loops.trainer, save_every="auto"),
}
_PEERS = {
    "Lightning": partial(peers.lightning, save_every=_SAVE_EVERY),
    "Hugging Face Trainer": partial(peers.hugging_face, save_every=_SAVE_EVERY),
}


def measure(setup: Setup) -> list[Figure]:
    # Uneven, so that kills fall at different places between two saves.
    lives = setup.size([30 + 0.4 * offset for offset in (0, 3, -2, 1, -4, 4, -1, 2, -3)], [15, 15])
    others = [n for n, module, _ in peers.ALL if n in _PEERS and setup.has_peer(module)]
    names = [*_OURS, *others]
    folders, locks = {n: setup.new_folder() for n in names}, {n: Lock() for n in names}
    speeds: dict[str, list[float]] = {name: [] for name in names}
    cores: SimpleQueue[int] = SimpleQueue()
    for core in range(len(os.sched_getaffinity(0))):
        cores.put(core)

    def compete(name: str, seconds: float) -> None:
        with locks[name]:
            core, before = cores.get(), _kept(name, folders[name])
            try:
                _live(name, folders[name], core, seconds)
            finally:
                cores.put(core)
            speeds[name].append((_kept(name, folders[name]) - before) * 3600 / seconds)

    # Lives run side by side, each on a core of its own, and the contestants take turns.
    turns = [(n, seconds) for seconds in lives for n in names]
    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(compete, *zip(*turns, strict=True)))
    rivals = [name for name in others if all(speeds[name])]
    return [
        *(Figure(name, speeds[name], " steps/h") for name in names),
        *(ratio(f"Trainer over {name}", speeds["Trainer"], speeds[name]) for name in rivals),
    ]


def _kept(name: str, folder: Path) -> int:
    if name in _PEERS:
        return peers.newest_checkpoint(folder)[0]
    started = (folder / "run/run.json").exists()
    return (started and surefoot.status(folder / "run")["step"]) or 0


def _live(name: str, folder: Path, core: int, seconds: float) -> None:
    command = [sys.executable, "-m", "benchmarks.kills", name, str(folder), str(core)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:  # which has sent SIGKILL
        return
    raise RuntimeError(f"{name} ended before its kill:\n{done.stderr}")


if __name__ == "__main__":
    pin(int(sys.argv[3]))
    peers.hide((*peers.UNUSED, "transformers") if sys.argv[1] == "Lightning" else peers.UNUSED)
    fused = partial(torch.optim.AdamW, lr=workloads.LR, fused=True)
    (_OURS | _PEERS)[sys.argv[1]](replace(workloads.lm(), optimizer=fused), Path(sys.argv[2]))
