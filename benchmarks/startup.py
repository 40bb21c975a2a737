"""What surefoot adds to a program's start, and how long `surefoot status` takes."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, timed

# Building the first optimizer imports more of torch. That is counted for neither side.
_PROGRAM = """
import os, sys
from time import perf_counter
began = perf_counter()
import torch
torch_seconds = perf_counter() - began

began = perf_counter()
{load}
seconds = perf_counter() - began

model, data = torch.nn.Linear(4, 1), torch.ones(8, 4)
optimizer = torch.optim.SGD(model.parameters())
model(data).sum().backward()
optimizer.step()

began = perf_counter()
{use}
print([torch_seconds, seconds + perf_counter() - began], flush=True)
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
    status = []
    for _ in range(setup.size(9, 1)):
        _, without = json.loads(_python("-c", _PROGRAM.format(load="", use="")))
        for name, use in _USES.items():
            folder = setup.new_folder()
            program = _PROGRAM.format(load=f"from surefoot import {name}", use=use)
            theirs, seconds = json.loads(_python("-c", program, folder))
            torch[name].append(theirs)
            ours[name].append(seconds - without)
        status.append(timed(lambda folder=folder: _python("-m", "surefoot", "status", folder)))
    return [
        milliseconds("import torch", [seconds for each in torch.values() for seconds in each]),
        *(ratio(f"import {n}, and run one step", ours[n], torch[n]) for n in _USES),
        ratio("surefoot status, the whole process", status, torch["Trainer"]),
    ]


def _python(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout
