"""Samples as a median with an interval."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    samples: Sequence[float]
    unit: str


def interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval of the median, for any distribution. Below nine samples it is their range."""
    ordered, count = sorted(samples), len(samples)
    dropped, tail = 0, 1
    while (tail := tail + math.comb(count, dropped + 1)) * 40 <= 2**count:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]


def ratio(name: str, ours: Iterable[float], theirs: Iterable[float]) -> Figure:
    """Pair by pair, so that a drift in the machine's speed cancels out."""
    return Figure(name, [a / b for a, b in zip(ours, theirs, strict=True)], "x")


def milliseconds(name: str, seconds: Iterable[float]) -> Figure:
    return Figure(name, [each * 1e3 for each in seconds], " ms")


def table(figures: Iterable[Figure]) -> str:
    rows = [("measure", "median", "interval", "n")]
    for figure in figures:
        count = len(figure.samples)
        rows.append(
            (
                figure.name,
                _number(statistics.median(figure.samples)) + figure.unit,
                " to ".join(map(_number, interval(figure.samples))) if count > 1 else "",
                str(count),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _number(value: float) -> str:
    decimals = 3 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{decimals}f}"
