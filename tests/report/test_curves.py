import numpy as np
import pytest

from surefoot.report.curves import BUCKETS, from_points, read_curves, thin
from surefoot.report.plots import choose_scale


def test_a_million_points_keep_their_spikes_and_their_gaps():
    steps = np.arange(1.0, 1_000_001)
    values = np.random.default_rng(0).uniform(1, 2, len(steps))
    values[[123_456, 654_321]] = 500, -3
    values[800_000:810_000] = np.nan
    curve = from_points(steps, values)
    assert len(curve.mean) == BUCKETS
    up, down = np.nanargmax(curve.high), np.nanargmin(curve.low)
    assert (curve.high[up], curve.low[down]) == (500, -3)
    assert curve.first[up] <= 123_457 <= curve.last[up]
    assert curve.mean[up] == pytest.approx(
        values[int(curve.first[up]) - 1 : int(curve.last[up])].mean()
    )
    assert (curve.first[0], curve.last[-1], curve.newest) == (1, 1_000_000, values[-1])
    assert (curve.first[1:] == curve.last[:-1] + 1).all()
    assert np.isnan(curve.mean).sum() in (3, 4)
    assert curve.not_finite == 10_000
    one = thin(curve, 1)
    assert [*one.low, *one.mean, *one.high] == pytest.approx([-3, np.nanmean(values), 500])


def test_short_curves_are_whole_and_only_numbers_count():
    lines = [{"step": 1, "a": 2, "note": "x"}, {"step": 2, "a": None}, {"step": 5, "a": 0.5}]
    ((key, curve),) = read_curves(lines).items()
    assert (key, curve.thinned, curve.newest) == ("a", False, 0.5)
    np.testing.assert_array_equal([curve.middle, curve.mean], [[1, 2, 5], [2, np.nan, 0.5]])


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([3, 2, 1], "linear"),
        ([3, 2, 1e6, np.nan], "log"),
        ([3, 0, -2, 1, 1e6], "symlog"),
        ([0, 0, 0, 0.5, 1], "linear"),
        ([np.nan, 0], "linear"),
    ],
)
def test_one_huge_value_does_not_flatten_the_rest(values, scale):
    assert choose_scale(np.array(values), linear=False) == scale
