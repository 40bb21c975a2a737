"""Where a step's time goes: what is saved when one part of surefoot is taken out.

A timer around the part would say less. It misses what the part costs the rest in cold caches.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks import loops, mlp, workloads
from benchmarks.figures import Figure
from benchmarks.harness import Contestant, Setup, Tick, race


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


# Each part's functions, and what stands in for them.
_SEEDERS = ("data.seeds", "run.loop", "trainer.passes")
_SHARED: dict[str, dict[str, Callable[..., Any]]] = {
    "seeding three generators, twice": {f"surefoot.{at}:reseed": _nothing for at in _SEEDERS},
    "the log line": {"surefoot.run.journal:Journal.log": _nothing},
}
_GUARD = {
    "surefoot.strategies.base:Strategy.gradient_norm": lambda *_: 1.0,
    "surefoot.trainer.buffers:BufferBackup.take": _nothing,
}


def measure(setup: Setup) -> list[Figure]:
    workload = workloads.mlp(by_sample=True)
    trains = {
        "Run": (loops.run, _SHARED),
        "Trainer": (loops.trainer, {**_SHARED, "the guard's norm and copy of buffers": _GUARD}),
    }
    contestants = {"plain": loops.contestant(loops.plain, workload)}
    for name, (train, parts) in trains.items():
        whole = contestants[name] = loops.contestant(train, workload)
        contestants |= {f"{name}: {part}": _without(whole, parts[part]) for part in parts}
    seconds = race(setup, contestants, **mlp.turns(setup))
    figures = []
    for name in (name for name in contestants if ":" in name):
        rows = zip(seconds[name.partition(":")[0]], seconds[name], seconds["plain"], strict=True)
        figures.append(
            Figure(name, [100 * (all_ - less) / plain for all_, less, plain in rows], "%")
        )
    return figures


def _without(whole: Contestant, stand_ins: Mapping[str, Callable[..., Any]]) -> Contestant:
    def contestant(tick: Tick, folder: Path) -> None:
        for path, stand_in in stand_ins.items():
            owner, _, name = path.replace(":", ".").rpartition(".")
            resolve_name(path)  # fails if it has moved
            setattr(resolve_name(owner), name, stand_in)
        whole(tick, folder)

    return contestant
