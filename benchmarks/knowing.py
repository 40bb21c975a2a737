"""What knowing a run's data and code adds to a whole start, with 1 GB of data in memory."""

import json
import subprocess
import sys

import torch

from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup

_COLUMNS = 1024
_PROGRAM = """
from time import perf_counter
began = perf_counter()
import os, sys, torch, surefoot
from surefoot.data import planned
from surefoot.folder import source

def timed(function):
    def call(*arguments, **keywords):
        before = perf_counter()
        result = function(*arguments, **keywords)
        knowing.append(perf_counter() - before)
        return result
    return call

class Own(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.y = x, y
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return self.x[index], self.y[index]

knowing = []
planned.describe_samples, source.running = timed(planned.describe_samples), timed(source.running)
x, y = torch.load(sys.argv[2], weights_only=True)
data = {data}
model = torch.nn.Linear(x.shape[1], 1)
optimizer = torch.optim.AdamW(model.parameters())
with surefoot.Run(sys.argv[1], {{"model": model, "optimizer": optimizer}}) as run:
    for batch in run.batches(data, 32):
        assert len(knowing) == 2
        print([perf_counter() - began, sum(knowing)], flush=True)
        os._exit(0)
"""
_DATA = {
    "a TensorDataset": "torch.utils.data.TensorDataset(x, y)",
    "a data set of the user's class": "Own()",
    "a list of samples": "list(zip(x, y))",
}


def measure(setup: Setup) -> list[Figure]:
    folder, rows = setup.new_folder(), setup.size(2**18, 64)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save([torch.rand(rows, _COLUMNS), torch.arange(rows) % 2], folder / "data.pt")
    figures = []
    for name, data in _DATA.items():
        (folder / "train.py").write_text(_PROGRAM.format(data=data))
        starts = []
        for _ in range(setup.size(5, 1)):
            command = [sys.executable, folder / "train.py", setup.new_folder(), folder / "data.pt"]
            starts.append(json.loads(subprocess.check_output(command)))
        without = [whole - knowing for whole, knowing in starts]
        figures += [
            milliseconds(f"a start on {name}, without", without),
            ratio("with", [whole for whole, _ in starts], without),
        ]
    return figures
