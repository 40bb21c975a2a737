"""What looking for `surefoot save`, `stop` and `set` adds to a step of a tiny MLP."""

from pathlib import Path

from benchmarks import loops, workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, race
from surefoot.run.control import Inbox


def _deaf(workload: workloads.Workload, folder: Path) -> None:
    """Each contestant has a process of its own."""
    Inbox.open = Inbox.take = lambda *_, **__: None
    Inbox.wants_stop = False
    loops.trainer(workload, folder)


def measure(setup: Setup) -> list[Figure]:
    workload = workloads.mlp(by_sample=False)
    # The second deaf one shows how small a difference this machine can resolve.
    trains = {"deaf": _deaf, "deaf again": _deaf, "looking for requests": loops.trainer}
    full = {"steps": 64, "warm_up": 1, "rounds": 6, "heats": 9}
    seconds = race(
        setup,
        {name: loops.contestant(train, workload) for name, train in trains.items()},
        **setup.size(full, {"steps": 2, "rounds": 2, "heats": 1}),
    )
    deaf = seconds.pop("deaf")
    figures = [milliseconds("a Trainer that is deaf to requests", deaf)]
    return figures + [ratio(name, ours, deaf) for name, ours in seconds.items()]
