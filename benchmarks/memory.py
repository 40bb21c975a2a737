"""Memory to save and to load, and bytes written when most weights are frozen."""

from pathlib import Path

import surefoot
from benchmarks import workloads
from benchmarks.figures import Figure
from benchmarks.harness import Peak, Setup, bytes_written, in_fork
from benchmarks.workloads import Workload

_SAVES = 3


def measure(setup: Setup) -> list[Figure]:
    layers, width = setup.size((8, 2048), (2, 64))
    workload, folder = workloads.stack(layers, width), setup.new_folder()
    largest = 4 * width**2
    state = 3 * layers * largest
    _saving(workloads.stack(1, 8), setup.new_folder(), True)  # so that imports do not count
    in_background = in_fork(_saving, workload, folder, True)
    in_place = in_fork(_saving, workload, setup.new_folder(), False)
    # A new optimizer has no moments, so those are part of the state that loading adds.
    loading = in_fork(_loading, workload, folder) - 2 * layers * largest
    frozen = in_fork(_share_written, workloads.stack(100, setup.size(512, 16)), setup.new_folder())
    return [
        Figure("the state", [state / 1e6], " MB"),
        # To two places: the saving thread's stack and the manifest take a little more.
        Figure("extra to save, in copies of the state", [round(in_background / state, 2)], "x"),
        Figure("the same with background_save=False", [round(in_place / state, 2)], "x"),
        Figure("extra to load, in largest tensors", [loading / largest], "x"),
        Figure("bytes written with 99% of the weights frozen", [100 * frozen], "%"),
    ]


def _saving(workload: Workload, folder: Path, background: bool) -> int:
    model, optimizer = workload.build()
    workload.step(model, optimizer, workload.data[:1])
    state = {"model": model, "optimizer": optimizer}
    run = surefoot.Run(folder, state, save_every=1, keep=1, background_save=background)
    peak = Peak()
    with run:
        for _ in run.steps(_SAVES):
            pass
    return peak.bytes


def _loading(workload: Workload, folder: Path) -> int:
    model, optimizer = workload.build()
    run = surefoot.Run(folder, {"model": model, "optimizer": optimizer})
    peak = Peak()
    with run:
        assert run.step == _SAVES
        return peak.bytes


def _share_written(workload: Workload, folder: Path) -> float:
    """What a save passes to `write`, over the size of the checkpoint that it makes."""
    model = workload.model()
    model[:-1].requires_grad_(False)
    optimizer = workload.optimizer(model[-1].parameters())
    with surefoot.Run(folder, {"model": model, "optimizer": optimizer}, save_every=1) as run:
        before = bytes_written()
        for batch in run.batches(workload.data, workload.batch_size, steps=_SAVES):
            workload.step(model, optimizer, batch)
    written = (bytes_written() - before) / _SAVES
    return written / surefoot.status(folder)["checkpoints"][-1]["size"]
