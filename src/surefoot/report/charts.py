"""Which curves share a chart, and the title, legend and readout around each."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.errors import counted
from surefoot.report.curves import thin
from surefoot.report.history import History
from surefoot.report.markup import Html, join, number, row, table, tag
from surefoot.report.plots import MARKS, Series, draw, run_color

_MOST_CHARTS = 37
_NARROW_BUCKETS = 120
_FIRST, _LAST = ("loss",), ("lr", "grad_norm")
_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm"}
_SCALES = {"log": "log scale", "symlog": "log scale away from 0"}

Marks = dict[int, dict[str, list[int]]]


def charts(runs: Sequence[History]) -> Html:
    """The loss, or else the first metric, at full width with the events; then the rest."""
    marks = {index: _marks(run) for index, run in enumerate(runs)}
    marked = [step for kinds in marks.values() for steps in kinds.values() for step in steps]
    last_step = max([1, *marked, *(run.step for run in runs)])
    groups = list(group_series(runs).items()) or [("No metrics are logged yet", [])]
    figures = [
        _figure(title, series, marks, last_step, index)
        for index, (title, series) in enumerate(groups[:_MOST_CHARTS])
    ]
    undrawn = [one for _, series in groups[_MOST_CHARTS:] for one in series]
    return join([tag("div", *figures, class_="charts"), _undrawn(undrawn, runs)])


def group_series(runs: Sequence[History]) -> dict[str, list[Series]]:
    """A metric's training and validation curves, from every run, under the metric's name."""
    groups: dict[str, list[Series]] = {}
    for index, run in enumerate(runs):
        for key, curve in run.curves.items():
            stage, _, metric = key.partition("/")
            name = metric if metric and stage in ("train", "valid") else key
            groups.setdefault(name, []).append(Series(index, key, curve, key == f"valid/{name}"))
    groups.pop("epoch", None)  # a straight line; the table of runs has its value
    middle = [name for name in groups if name not in _FIRST + _LAST]
    # The learning rate and its kind come last, but never fall off the end of the page.
    cut = _MOST_CHARTS - len(_FIRST + _LAST)
    order = [*_FIRST, *middle[:cut], *_LAST, *middle[cut:]]
    return {name: groups[name] for name in order if name in groups}


def run_label(index: int, run: History) -> Html:
    return join([tag("i", class_="swatch", style=f"background:{run_color(index)}"), run.name])


def _marks(run: History) -> dict[str, list[int]]:
    marks = {kind: [event["step"] for event in run.of(kind)] for kind in MARKS}
    marks["checkpoint"] += run.checkpoints
    return {kind: sorted(set(steps)) for kind, steps in marks.items() if steps}


def _figure(name: str, series: list[Series], marks: Marks, last_step: int, index: int) -> Html:
    wide = index == 0
    if not wide:
        marks = {one.run: marks[one.run] for one in series}
        series = [replace(one, curve=thin(one.curve, _NARROW_BUCKETS)) for one in series]
    plot = draw(series, marks, last_step, number=index, wide=wide, linear=name == "lr")
    not_finite = sum(one.curve.not_finite for one in series)
    remarks = [
        "dashed: validation" if any(one.dashed for one in series) else None,
        _SCALES.get(plot.scale),
        f"{not_finite:,} not finite" if not_finite else None,
    ]
    caption = tag(
        "figcaption",
        tag("b", _TITLES.get(name, name)),
        tag("span", " · ".join(filter(None, remarks))),
        _legend(marks) if wide else None,
    )
    readout = {"span": plot.span, "steps": last_step, "series": [_points(one) for one in series]}
    return tag(
        "figure",
        caption,
        tag("div", plot.svg, class_="plot"),
        class_="card wide" if wide else "card",
        data_readout=json.dumps(readout, separators=(",", ":")),
    )


def _legend(marks: Marks) -> Html:
    shown = [kind for kind in MARKS if any(kind in kinds for kinds in marks.values())]
    keys = [
        tag("span", tag("i", MARKS[kind].glyph, style=f"color:{MARKS[kind].color}"), kind)
        for kind in shown
    ]
    return tag("span", *keys, class_="legend")


def _points(series: Series) -> dict[str, object]:
    """What the readout shows: a bucket is [step, value], or [first, last, mean, low, high]."""
    curve = series.curve
    points = [
        [int(first), _short(mean)]
        if first == last
        else [int(first), int(last), _short(mean), _short(low), _short(high)]
        for first, last, mean, low, high in zip(
            curve.first, curve.last, curve.mean, curve.low, curve.high, strict=True
        )
    ]
    return {"run": series.run, "key": series.key, "points": points}


def _short(value: float) -> float | None:
    return float(f"{value:.4g}") if np.isfinite(value) else None


def _undrawn(series: list[Series], runs: Sequence[History]) -> Html | None:
    if not series:
        return None
    rows = [row(run_label(s.run, runs[s.run]), s.key, number(s.curve.newest)) for s in series]
    summary = tag("summary", f"{counted(len(series), 'more curve')}, not drawn")
    return tag("details", summary, table(["run", "key", "newest"], rows, "words"))
