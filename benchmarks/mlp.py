"""Step time on a tiny MLP, where a trainer's own overhead is all that differs."""

from functools import partial
from statistics import median

from benchmarks import loops, peers, workloads
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, race


def measure(setup: Setup) -> list[Figure]:
    others = {}
    for name, module, train in peers.ALL:
        if setup.has_peer(module):
            peers.preload(module)
            others[name] = train
    # The second plain loop shows how small a difference this machine can resolve.
    trains = {"plain loop": loops.plain, "plain loop again": loops.plain}
    trains |= {"Run": loops.run, "Trainer": loops.trainer}
    trains |= {"Trainer, named optimizer": partial(loops.trainer, optimizer=workloads.NAMED)}
    trains |= others
    # One epoch of 256 steps to warm up, and one that is timed.
    full = {"steps": 32, "warm_up": 8, "rounds": 8, "heats": 25}
    turns = setup.size(full, {"steps": 2, "rounds": 2, "heats": 1})

    figures = []
    for kind, by_sample in (("Dataset", True), ("TensorDataset", False)):
        workload = workloads.mlp(by_sample=by_sample)
        seconds = race(
            setup,
            {name: loops.contestant(train, workload) for name, train in trains.items()},
            **turns,
        )
        plain = seconds.pop("plain loop")
        figures.append(milliseconds(f"{kind}: plain loop", plain))
        for name, ours in seconds.items():
            figures.append(ratio(f"{kind}: {name}", ours, plain))
        if others:
            best = min(others, key=lambda name: median(ratio("", seconds[name], plain).samples))
            name = f"{kind}: Trainer over the fastest peer, {best}"
            figures.append(ratio(name, seconds["Trainer"], seconds[best]))
    return figures
