"""The cost of a step under each engine, beside a hand-written loop.

    torchrun --nproc-per-node 2 scripts/bench_distributed.py [ddp|fsdp] [ROUNDS]

The variants take turns, and each figure is the median of the rounds, with its quartiles. CPU time
is summed over the processes. Every variant has the same data, fused AdamW and micro-batches.
"""

import contextlib
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import surefoot
from surefoot.group import join

BATCH, WARM_UP = 64, 3
# Width, timed steps, and micro-batches for each process.
JOBS = [(64, 50, 1), (512, 15, 1), (512, 10, 4)]


def build(width):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(4))
    return nn.Sequential(*blocks, nn.Linear(width, 10))


def sharded(model):
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    for unit in (*model[:-1], model):
        fully_shard(unit, mesh=mesh)
    model.no_sync = contextlib.nullcontext  # gradients stay sharded, as under surefoot
    return model


def by_hand(width, data, parts, loss_fn, wrap=DistributedDataParallel):
    model = wrap(build(width))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(data, BATCH // join().size // parts, sampler=DistributedSampler(data))
    for number, batch in enumerate(loader, 1):
        last = number % parts == 0
        with contextlib.nullcontext() if last else model.no_sync():
            (loss_fn(model, batch) / parts).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()


def by_trainer(width, data, parts, loss_fn, **options):
    group = join()
    folder = group.first(tempfile.mkdtemp)
    sizes = {"batch_size": BATCH, "micro_batch_size": BATCH // group.size // parts}
    model = partial(build, width)
    surefoot.Trainer(folder, model, loss_fn, device="cpu", progress=False, **sizes, **options).fit(
        data, epochs=1
    )
    group.first(lambda: shutil.rmtree(folder))


# The first of each family is what the others are compared with.
FAMILIES = {
    "ddp": {
        "DDP by hand": by_hand,
        "ddp": partial(by_trainer, strategy="ddp"),
        "elastic_bits": partial(by_trainer, elastic_bits=True),
    },
    "fsdp": {
        "FSDP by hand": partial(by_hand, wrap=sharded),
        "fsdp": partial(by_trainer, strategy="fsdp"),
    },
}


def measure(variant, width, steps, parts):
    """Milliseconds a step: on the clock, and of CPU."""
    rows, marks = BATCH * (WARM_UP + steps + 1), []
    data = TensorDataset(torch.randn(rows, width), torch.randint(10, (rows,)))

    def loss_fn(model, batch):
        marks.append((time.perf_counter(), time.process_time()))
        return F.cross_entropy(model(batch[0]), batch[1])

    variant(width, data, parts, loss_fn)
    first, last = marks[WARM_UP * parts], marks[-parts]
    wall, cpu = (1000 * (end - start) / steps for start, end in zip(first, last, strict=True))
    return wall, join().sum([cpu])[0]


def main(family="ddp", count="15"):
    group, variants = join(), FAMILIES[family]
    for width, steps, parts in JOBS:
        rounds = [
            [measure(variant, width, steps, parts) for variant in variants.values()]
            for _ in range(int(count))
        ]
        size = sum(parameter.numel() for parameter in build(width).parameters())
        for index, name in enumerate(variants if group.rank == 0 else ()):
            line = f"{size:>9,} parameters, {parts} micro-batches  {name:<13}"
            for kind, label in enumerate(("clock", "CPU")):
                time_ms = statistics.median(each[index][kind] for each in rounds)
                ratios = [each[index][kind] / each[0][kind] for each in rounds]
                low, middle, high = statistics.quantiles(ratios, n=4)
                line += f"  {label} {time_ms:6.1f} ms {middle:.2f}x ({low:.2f} to {high:.2f})"
            print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
