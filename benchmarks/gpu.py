"""Steps and saves on one GPU, against a plain loop: python -m benchmarks.gpu [--quick]"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import surefoot
from benchmarks.figures import Figure, milliseconds, ratio, table
from benchmarks.harness import rotated
from benchmarks.workloads import Workload, stack

WARM_UP = 5


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="where to write")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    logging.getLogger("surefoot").setLevel(logging.WARNING)
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)
    print(table(measure(args.folder, args.quick)))


def measure(parent: Path, quick: bool) -> list[Figure]:
    layers, width, steps, rounds = (2, 8, 2, 1) if quick else (16, 2048, 100, 5)
    workload = replace(stack(layers, width), batch_size=2 * width)  # 0.8 GB of state
    workload = replace(workload, data=workload.data.repeat(4, 1))
    saving = {"save_every": WARM_UP + steps // 2}
    contestants = {
        "plain loop": _plain,
        "Run": _run,
        "Trainer": _trainer,
        "Trainer, deterministic=True": partial(_trainer, deterministic=True),
        "plain loop, with one torch.save": partial(_plain, **saving),
        "Trainer, with one save": partial(_trainer, **saving),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(rounds):
        for name in rotated(list(contestants), number):
            with tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent) as folder:
                seconds[name].append(_step_time(contestants[name], workload, Path(folder), steps))
    plain = seconds.pop("plain loop")
    return [
        milliseconds(f"plain loop, a step of {steps}", plain),
        *(ratio(name, ours, plain) for name, ours in seconds.items()),
    ]


def _step_time(train: Callable[..., None], workload: Workload, folder: Path, steps: int) -> float:
    calls, times = 0, []

    def tick() -> None:
        nonlocal calls
        if calls in (WARM_UP, WARM_UP + steps):
            torch.cuda.synchronize()
            times.append(perf_counter())
        calls += 1

    train(workload.ticking(tick), folder, WARM_UP + steps + 1)
    return (times[1] - times[0]) / steps


def _build(workload: Workload) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = workload.model().cuda()
    return model, workload.optimizer(model.parameters())


def _step(workload: Workload, model: nn.Module, optimizer: Any, batch: Tensor) -> Tensor:
    return workload.step(model, optimizer, batch.cuda(non_blocking=True))


def _loader(workload: Workload) -> DataLoader:
    return DataLoader(workload.data, workload.batch_size, shuffle=True, pin_memory=True)


def _plain(workload: Workload, folder: Path, steps: int, save_every: int | None = None) -> None:
    (model, optimizer), step = _build(workload), 0
    while True:
        for batch in _loader(workload):
            _step(workload, model, optimizer, batch)
            step += 1
            if step == save_every:
                torch.save([model.state_dict(), optimizer.state_dict()], folder / "state.pt")
            if step == steps:
                return


def _run(workload: Workload, folder: Path, steps: int) -> None:
    model, optimizer = _build(workload)
    with surefoot.Run(folder, {"model": model, "optimizer": optimizer}, progress=False) as run:
        for batch in run.batches(_loader(workload), steps=steps):
            run.log(loss=_step(workload, model, optimizer, batch))


def _trainer(workload: Workload, folder: Path, steps: int, **options: Any) -> None:
    options |= {"optimizer": workload.optimizer, "batch_size": workload.batch_size}
    trainer = surefoot.Trainer(folder, workload.model, workload.loss, progress=False, **options)
    trainer.fit(workload.data, steps=steps)


if __name__ == "__main__":
    main()
