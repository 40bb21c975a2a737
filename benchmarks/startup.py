"""What surefoot adds to a program's start, and how long `surefoot status` takes."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, timed

# Building the first optimizer imports more of torch. That is counted for neither side.
_PROGRAM = """
import gc, os, sys
from time import perf_counter
began = perf_counter()
import torch
torch_seconds = perf_counter() - began

full = []  # when each full garbage collection begins and ends
gc.callbacks.append(lambda _, info: info["generation"] == 2 and full.append(perf_counter()))
began = perf_counter()
from surefoot import {name}
import_seconds = perf_counter() - began
collecting = sum(full[1::2]) - sum(full[::2])

model, data = torch.nn.Linear(4, 1), torch.ones(8, 4)
optimizer = torch.optim.SGD(model.parameters())
model(data).sum().backward()
optimizer.step()
began = perf_counter()
{use}
print([torch_seconds, import_seconds + perf_counter() - began, collecting], flush=True)
os._exit(0)
"""
_USES = {
    "Run": """
with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for batch in run.batches(data, 8, steps=1):
        model(batch).sum().backward()
        optimizer.step()
""",
    "Trainer": """
Trainer(sys.argv[1], model, lambda model, x: model(x).sum(), batch_size=8).fit(data, steps=1)
""",
}


def measure(setup: Setup) -> list[Figure]:
    torch: dict[str, list[float]] = {name: [] for name in _USES}
    ours: dict[str, list[float]] = {name: [] for name in _USES}
    collecting: list[float] = []
    status = []
    for _ in range(setup.size(5, 1)):
        for name, use in _USES.items():
            folder = setup.new_folder()
            program = _PROGRAM.format(name=name, use=use)
            theirs, added, collected = json.loads(_python("-c", program, folder))
            collecting.append(collected / theirs)
            torch[name].append(theirs)
            ours[name].append(added)
        status.append(timed(lambda folder=folder: _python("-m", "surefoot", "status", folder)))
    return [
        milliseconds("import torch", [seconds for each in torch.values() for seconds in each]),
        *(ratio(f"import {n}, and run one step", ours[n], torch[n], 0.1) for n in _USES),
        Figure("of which a full garbage collection", collecting, "x"),
        ratio("surefoot status, the whole process", status, torch["Trainer"], 0.3),
    ]


def _python(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout
