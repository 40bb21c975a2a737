"""Where a step's time goes. Parts are timed inside real steps, where the caches are cold."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter
from typing import Any

from benchmarks import loops, workloads
from benchmarks.figures import Figure
from benchmarks.harness import Setup, in_fork

# Each function to time, and the part that it counts towards.
_SHARED = {
    "surefoot.data.seeds:reseed": "seeding three generators, twice",
    "surefoot.run.loop:reseed": "seeding three generators, twice",
    "surefoot.trainer.passes:reseed": "seeding three generators, twice",
    "surefoot.run.journal:Journal.log": "writing the log line",
    "surefoot.run.journal:Journal.end_step": "writing the log line",
}
_RUN = {**_SHARED, "surefoot.run.gradients:Gradients._note": "noting spent gradients"}
_TRAINER = {
    **_SHARED,
    "surefoot.strategies.base:Strategy.gradient_norm": "guard: the gradient's norm",
    "surefoot.trainer.step:Stepper._agree": "guard: reading loss and norm",
    "surefoot.trainer.buffers:BufferBackup.take": "guard: copying BatchNorm's buffers",
}
_OPTIMIZER = {"torch.optim:AdamW.step": "the optimizer"}


class _Done(Exception):
    pass


def measure(setup: Setup) -> list[Figure]:
    mlp, lm = workloads.mlp(by_sample=True), workloads.lm(tiny=setup.quick)
    figures = []
    for name, train, workload, parts, steps in (
        ("MLP, Run", loops.run, mlp, _RUN, setup.size(1000, 3)),
        ("MLP, Trainer", loops.trainer, mlp, _TRAINER, setup.size(1000, 3)),
        ("lm, plain loop", loops.plain, lm, _OPTIMIZER, setup.size(40, 3)),
    ):
        shares = in_fork(_shares, train, workload, setup.new_folder(), parts, steps)
        figures += [Figure(f"{name}: {part}", each, "%") for part, each in shares.items()]
    return figures


def _shares(
    train: Callable[..., None],
    workload: workloads.Workload,
    folder: Path,
    parts: Mapping[str, str],
    steps: int,
) -> dict[str, list[float]]:
    spent = dict.fromkeys(parts.values(), 0.0)
    shares: dict[str, list[float]] = defaultdict(list)
    began, count = 0.0, -1

    def timing(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = perf_counter()
            result = function(*arguments, **keywords)
            spent[part] += perf_counter() - began
            return result

        return timed

    def tick() -> None:
        nonlocal began, count
        step, count = perf_counter() - began, count + 1
        for part, seconds in spent.items():
            if count:
                shares[part].append(100 * seconds / step)
            spent[part] = 0.0
        if count == steps:
            raise _Done
        began = perf_counter()

    originals = {path: resolve_name(path) for path in parts}
    for path, function in originals.items():
        owner, _, name = path.replace(":", ".").rpartition(".")
        setattr(resolve_name(owner), name, timing(function, parts[path]))
    with contextlib.suppress(_Done):
        train(workload.ticking(tick), folder)
    return shares
