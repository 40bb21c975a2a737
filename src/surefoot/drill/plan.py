"""When to save and when to kill, given how long each run is."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

_SAVES_IN_SHORTEST = 8
_MOST_SAVES = 50


@dataclass(frozen=True)
class Kill:
    run: str
    step: int
    """Kill soon after this step."""
    latest: int
    """Should the run outpace the watcher, it waits here for the kill."""


def cadence(lengths: Mapping[str, int]) -> int:
    """Often enough that kills follow checkpoints, and rarely enough that they lose steps."""
    shortest, longest = min(lengths.values()), max(lengths.values())
    return max(1, shortest // _SAVES_IN_SHORTEST, longest // _MOST_SAVES)


def plan_kills(
    lengths: Mapping[str, int], save_every: int, count: int, generator: random.Random
) -> list[Kill]:
    """One kill in each of `count` equal stretches, all after a run's first checkpoint."""
    spans = {run: range(save_every, length) for run, length in lengths.items()}
    total = sum(map(len, spans.values()))
    count = min(count, total)
    kills = []
    for index in range(count):
        stop = (index + 1) * total // count
        position = generator.randrange(index * total // count, stop)
        for run, span in spans.items():
            if position < len(span):
                kills.append(Kill(run, span[position], span[min(stop, len(span) - 1)]))
                break
            position, stop = position - len(span), stop - len(span)
    return kills
