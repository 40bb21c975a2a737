"""Charts as inline SVG, drawn by matplotlib.

No text of the user's reaches matplotlib: titles and legends are HTML. So nothing is read as
mathtext, and any script that the browser has a font for is shown.
"""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from surefoot.report.curves import Curve
from surefoot.report.markup import Html

# These hold their contrast on both a light and a dark page.
_RUN_COLORS = (
    *("#3b78e7", "#e8832a", "#1f9e77", "#a463d8", "#d9569b"),
    *("#23a7c4", "#9a9a23", "#a9714b", "#6a6fd1", "#7f8b99"),
)
_MOST_MARKS = 150
_GREY = "#848c99"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 11.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": f"{_GREY}80",
    "axes.axisbelow": True,
    "grid.color": _GREY,
    "grid.alpha": 0.2,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.major.size": 0,
    "ytick.major.pad": 7,
}
# Sizes in points, which the page shows at about one to the pixel.
_WIDE, _NARROW = (1120, 290), (345, 170)
_LEFT, _RIGHT, _TOP, _BOTTOM, _LANE = 54, 16, 8, 24, 15


@dataclass(frozen=True)
class Mark:
    """How one kind of event is drawn. `glyph` is the same shape for the legend."""

    marker: str
    glyph: str
    color: str
    rule: bool = True


MARKS = {
    "checkpoint": Mark("|", "|", _GREY, rule=False),
    "resume": Mark(">", "▶", "#6283b0"),
    "skip": Mark("x", "✕", "#e5484d"),
    "rollback": Mark("<", "◀", "#d19a00"),
    "amend": Mark("^", "▲", "#2f9e74"),
    "damage": Mark("D", "◆", "#c2408f"),
}


@dataclass(frozen=True)
class Series:
    """One key of one run, which is given by its place on the page."""

    run: int
    key: str
    curve: Curve
    dashed: bool


@dataclass(frozen=True)
class Plot:
    """A drawn chart. Step 0 and the last step lie at `span`, as fractions of its width."""

    svg: Html
    scale: str
    span: tuple[float, float]


def run_color(run: int) -> str:
    return _RUN_COLORS[run % len(_RUN_COLORS)]


def draw(
    series: Sequence[Series],
    marks: Mapping[int, Mapping[str, Sequence[int]]],
    last_step: int,
    *,
    number: int,
    wide: bool,
    linear: bool,
) -> Plot:
    """Draw chart `number`. A wide one has a lane of marks for each run under its curves."""
    lanes = len(marks) * _LANE + 6 if wide else 0
    width, height = _WIDE if wide else _NARROW
    height += lanes
    # The salt keeps the ids of clip paths and markers apart between the page's charts.
    with matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": str(number)}]):
        figure = Figure(figsize=(width / 72, height / 72))

        def add_axes(bottom: int, top: int) -> Any:
            box = _LEFT / width, bottom / height, 1 - (_LEFT + _RIGHT) / width
            axes = figure.add_axes((*box, (top - bottom) / height))
            axes.set_xlim(0, last_step)
            axes.xaxis.set_major_locator(
                MaxNLocator(10 if wide else 4, steps=[1, 2, 5, 10], integer=True)
            )
            axes.xaxis.set_major_formatter(FuncFormatter(_step_label))
            return axes

        axes = add_axes(_BOTTOM + lanes, height - _TOP)
        scale = _set_scale(axes, series, linear)
        for one in series:
            _draw_series(axes, one)
        for run, kinds in marks.items():
            _draw_rules(axes, run, kinds, last_step)
        if wide:
            axes.set_xticks([])
            _draw_lanes(add_axes(_BOTTOM, _BOTTOM + lanes), marks, last_step)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    return Plot(_inline(text.getvalue()), scale, (_LEFT / width, 1 - _RIGHT / width))


def choose_scale(values: np.ndarray, linear: bool) -> str:
    """A scale on which one huge value does not flatten the rest."""
    sizes = np.abs(values[np.isfinite(values)])
    if linear or not sizes.any():
        return "linear"
    if np.nanmin(values) > 0 and sizes.max() > 30 * sizes.min():
        return "log"
    return "symlog" if sizes.max() > 100 * np.median(sizes[sizes > 0]) else "linear"


def _set_scale(axes: Any, series: Sequence[Series], linear: bool) -> str:
    ends = [part for one in series for part in (one.curve.low, one.curve.high)]
    values = np.concatenate([[], *ends])
    scale = choose_scale(values, linear)
    if scale == "log":
        axes.set_yscale("log")
        narrow = np.nanmax(values) < 300 * np.nanmin(values)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if narrow else (1,), numticks=7))
    elif scale == "symlog":
        usual = np.nanmedian(np.abs(values[values != 0]))
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(usual)), linscale=2)
        axes.yaxis.get_major_locator().set_params(numticks=6)
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(_value_label))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")
    return scale


def _draw_series(axes: Any, series: Series) -> None:
    curve = series.curve
    color, gid = run_color(series.run), f"run-{series.run}"
    if curve.thinned:
        # The edge keeps a spike visible when it is narrower than a pixel.
        look = {"facecolor": f"{color}30", "edgecolor": f"{color}66", "linewidth": 0.7}
        axes.fill_between(curve.middle, curve.low, curve.high, gid=gid, **look)
    known = np.pad(np.isfinite(curve.mean), 1)
    # A line needs two points: one that stands between gaps would not show without a dot.
    dots = known[1:-1] & ((~known[:-2] & ~known[2:]) | (len(curve.mean) <= 30))
    axes.plot(
        curve.middle,
        curve.mean,
        linewidth=1.7,
        linestyle=(0, (3, 1.6)) if series.dashed else "-",
        marker="o" if dots.any() else "",
        markersize=4.5,
        markerfacecolor="white" if series.dashed else color,
        markeredgewidth=1.3,
        zorder=3 if series.dashed else 2,
        markevery=dots,
        clip_on=False,
        color=color,
        gid=gid,
    )


def _draw_rules(axes: Any, run: int, kinds: Mapping[str, Sequence[int]], last_step: int) -> None:
    for kind, steps in kinds.items():
        steps = _apart(steps, last_step)
        # A forest of rules would hide the curves; the lane still has every mark.
        if MARKS[kind].rule and 0 < len(steps) <= 40:
            look = {"color": MARKS[kind].color, "alpha": 0.8, "linewidth": 1, "zorder": 1}
            across = axes.get_xaxis_transform()
            axes.vlines(steps, 0, 1, transform=across, linestyle=":", gid=f"run-{run}", **look)


def _draw_lanes(axes: Any, marks: Mapping[int, Mapping[str, Sequence[int]]], last: int) -> None:
    axes.set_ylim(len(marks) - 0.3, -0.7)
    axes.set_yticks([])
    for lane, (run, kinds) in enumerate(marks.items()):
        look = {"color": run_color(run), "alpha": 0.16, "solid_capstyle": "butt"}
        axes.plot([0, last], [lane, lane], linewidth=_LANE - 3, gid=f"run-{run} lane", **look)
        for kind, steps in kinds.items():
            steps = _apart(steps, last)
            axes.plot(
                steps,
                [lane] * len(steps),
                linestyle="",
                marker=MARKS[kind].marker,
                markersize=7,
                markeredgewidth=1.8 if kind == "skip" else 1,
                color=MARKS[kind].color,
                clip_on=False,
                gid=f"run-{run} mark-{kind}",
            )


def _apart(steps: Sequence[int], last_step: int) -> list[int]:
    """One step for each place on the chart that has any."""
    return list({step * _MOST_MARKS // last_step: step for step in steps}.values())


def _step_label(step: float, _: object) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if step >= size:
            return f"{step / size:g}{suffix}"
    return f"{step:g}"


def _value_label(value: float, _: object) -> str:
    if value == 0 or 1e-4 <= abs(value) < 1e5:
        return f"{value:.6g}"
    digits, exponent = f"{value:.3e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def _inline(svg: str) -> Html:
    """Make matplotlib's document an element of the page, and half its size."""
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    # What comes before the figure is metadata, and a style rule that would apply to the page.
    body = svg[svg.index('<g id="figure_1"') :]
    body = re.sub(r'id="(run-[^"]*)"', r'class="\1"', body)
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r' (?:d|x|y)="[^"]*"', lambda m: re.sub(r"(\.\d)\d+", r"\1", m[0]), body)
    body = re.sub(r">\s+<", "><", re.sub(r"\s+", " ", body))
    return Html(f'<svg {box} aria-hidden="true">{body}')
