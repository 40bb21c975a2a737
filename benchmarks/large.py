"""Peak memory of each process under `fsdp` with a sharded build, on a Llama of 1 GB."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.fsdp

import surefoot
from benchmarks import workloads
from benchmarks.figures import Figure
from benchmarks.harness import Peak, Setup, in_fork
from benchmarks.workloads import Workload

_PROCESSES = 4
_IDS = torch.zeros(_PROCESSES, 8, dtype=torch.long)


def measure(setup: Setup) -> list[Figure]:
    llama = workloads.llama(*setup.size((20, 1024), (2, 16)), context=8)
    with torch.device("meta"):
        model = llama.model()
    whole, block = (sum(p.nbytes for p in m.parameters()) for m in (model, model.model.layers[0]))
    folder = setup.new_folder()
    in_fork(lambda: llama.model().save_pretrained(folder / "pretrained"))
    figures = [Figure("the weights", [whole / 1e6], " MB"), Figure("a block", [block / 1e6], " MB")]
    # After a step the state is the weights and AdamW's two moments.
    for name, work, copies in (
        ("building", _build, 1),
        ("loading safetensors", _load, 1),
        ("saving", _save, 3),
        ("resuming", _resume, 3),
    ):
        peak = max(_on_every_process(work, llama, folder, setup.new_folder()))
        needed = copies * whole / _PROCESSES + block
        figures.append(Figure(f"{name}, over a share and a block", [peak / needed], "x"))
    shutil.rmtree(folder)
    return figures


def _on_every_process(
    work: Callable[..., int], llama: Workload, folder: Path, scratch: Path
) -> list[int]:
    def member(rank: int) -> int:
        dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=_PROCESSES)
        # So that what a first run imports does not count.
        _trainer(workloads.llama(1, 16, 8), scratch / "idle").fit(_IDS, steps=1)
        return work(llama, folder, Peak())

    with ThreadPoolExecutor(_PROCESSES) as pool:
        return list(pool.map(lambda rank: in_fork(member, rank), range(_PROCESSES)))


def _trainer(llama: Workload, folder: Path, **options: Any) -> surefoot.Trainer:
    return surefoot.Trainer(
        folder,
        llama.model,
        llama.loss,
        strategy={"name": "fsdp", "build": "sharded"},
        batch_size=_PROCESSES,
        keep=1,
        background_save=False,
        progress=False,
        **options,
    )


def _build(llama: Workload, folder: Path, peak: Peak) -> int:
    _trainer(llama, folder / "run")
    return peak.bytes


def _load(llama: Workload, folder: Path, peak: Peak) -> int:
    _trainer(llama, folder / "run", init_from=folder / "pretrained")
    return peak.bytes


def _save(llama: Workload, folder: Path, peak: Peak) -> int:
    class ForgetsTheStep:
        def after_step(self, trainer: surefoot.Trainer, values: dict[str, Any]) -> None:
            peak.forget()

    _trainer(llama, folder / "run", callbacks=[ForgetsTheStep()]).fit(_IDS, steps=1)
    return peak.bytes


def _resume(llama: Workload, folder: Path, peak: Peak) -> int:
    assert _trainer(llama, folder / "run").fit(_IDS, steps=1).step == 1
    return peak.bytes
