"""A metric's values, thinned to what a chart can show without losing a spike."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

BUCKETS = 400
_DRAWN_WHOLE = 200
_FEWEST_IN_A_BUCKET = 4
# Far enough from the largest float that sums and axis margins cannot overflow.
_LARGEST_DRAWN = 1e150


@dataclass(frozen=True)
class Curve:
    """Neighbouring steps in buckets. A bucket with no finite value holds NaN, and draws a gap."""

    first: np.ndarray
    last: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray
    newest: float
    not_finite: int

    @property
    def middle(self) -> np.ndarray:
        return (self.first + self.last) / 2

    @property
    def thinned(self) -> bool:
        return bool((self.first != self.last).any())


def read_curves(records: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """A curve for each key that holds numbers, in the order that the keys first appear."""
    # Flat arrays take 16 bytes a value; a million parsed lines would take ten times that.
    columns: dict[str, array[float]] = {}
    for record in records:
        step = record["step"]
        for key, value in record.items():
            if value is None:
                value = np.nan
            elif not isinstance(value, (float, int)) or key == "step":
                continue
            try:
                column = columns[key]
            except KeyError:
                column = columns[key] = array("d")
            column.append(step)
            column.append(value)
    return {key: thin(*np.frombuffer(column).reshape(-1, 2).T) for key, column in columns.items()}


def thin(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Put the points in buckets of equal width. The first and the last point stay by themselves."""
    count = len(steps)
    if count <= _DRAWN_WHOLE:
        starts = np.arange(count)
    else:
        edges = np.linspace(steps[0], steps[-1], min(BUCKETS, count // _FEWEST_IN_A_BUCKET) + 1)
        starts = np.union1d(np.searchsorted(steps, edges).clip(0, count - 1), [0, 1, count - 1])
    finite = np.isfinite(values)
    drawn = np.where(finite, values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN), np.nan)
    with np.errstate(invalid="ignore"):
        mean = np.add.reduceat(np.nan_to_num(drawn), starts) / np.add.reduceat(finite, starts)
    return Curve(
        first=steps[starts],
        last=steps[np.append(starts[1:], count) - 1],
        low=np.fmin.reduceat(drawn, starts),
        mean=mean,
        high=np.fmax.reduceat(drawn, starts),
        newest=float(values[-1]),
        not_finite=int(count - finite.sum()),
    )
