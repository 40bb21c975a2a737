"""A metric's values, thinned to what a chart can show without losing a spike."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

BUCKETS = 400
_DRAWN_WHOLE = 200
_FEWEST_IN_A_BUCKET = 6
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
    count: np.ndarray  # of finite values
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
    # Bucket arrays take 16 bytes a value; a million parsed lines would take ten times that.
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
    return {
        key: from_points(*np.frombuffer(column).reshape(-1, 2).T) for key, column in columns.items()
    }


def from_points(steps: np.ndarray, values: np.ndarray) -> Curve:
    """The curve through these points, thinned for the widest chart."""
    finite = np.isfinite(values)
    drawn = np.where(finite, values.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN), np.nan)
    not_finite = int(len(values) - finite.sum())
    whole = Curve(steps, steps, drawn, drawn, drawn, finite, float(values[-1]), not_finite)
    if len(steps) <= _DRAWN_WHOLE:
        return whole
    return thin(whole, min(BUCKETS, len(steps) // _FEWEST_IN_A_BUCKET))


def thin(curve: Curve, buckets: int) -> Curve:
    """Merge neighbours into at most this many buckets, of equal width in steps."""
    size = len(curve.mean)
    if size <= buckets:
        return curve
    edges = np.linspace(curve.first[0], curve.last[-1], buckets, endpoint=False)
    starts = np.union1d(np.searchsorted(curve.first, edges[1:]).clip(0, size - 1), [0])
    count = np.add.reduceat(curve.count, starts)
    with np.errstate(invalid="ignore"):
        mean = np.add.reduceat(np.nan_to_num(curve.mean) * curve.count, starts) / count
    return replace(
        curve,
        first=curve.first[starts],
        last=curve.last[np.append(starts[1:], size) - 1],
        low=np.fmin.reduceat(curve.low, starts),
        mean=mean,
        high=np.fmax.reduceat(curve.high, starts),
        count=count,
    )
