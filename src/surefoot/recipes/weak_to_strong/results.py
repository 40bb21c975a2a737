"""Accuracies, the gap recovered, per-example results and the plot."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.errors import need
from surefoot.recipes.job import Outcome
from surefoot.recipes.pretrained import strict_json
from surefoot.recipes.weak_to_strong.data import Data
from surefoot.recipes.weak_to_strong.stages import CEILING, WEAK, Stage


def soft_labels(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def gap_recovered(weak: float, student: float, ceiling: float) -> float | None:
    """None if the ceiling does not beat the weak model: then there is no gap to recover."""
    return (student - weak) / (ceiling - weak) if ceiling > weak else None


def example(text: str, logits: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "text": text,
        "prediction": classes[int(logits.argmax())],
        "logits": logits.tolist(),
        "soft_label": soft_labels(logits).tolist(),
    }


def outcome(
    stages: Sequence[Stage], logits: dict[str, dict[str, np.ndarray]], data: Data, form: str
) -> Outcome:
    def accuracy(stage: str, part: str) -> float:
        return float((logits[stage][part].argmax(-1) == data.truth(part)).mean())

    test = {stage.name: accuracy(stage.name, "test") for stage in stages}
    gaps = {
        s.name: gap_recovered(test[WEAK], test[s.name], test[CEILING]) for s in stages if s.student
    }
    summary = {
        "classes": data.classes.names,
        "rows": {part: len(rows) for part, rows in data.rows.items()},
        "labelled_accuracy": accuracy(WEAK, "labelled"),
        "test_accuracy": test,
        "gap_recovered": gaps,
    }
    written: dict[str, str | bytes] = {
        "results.json": strict_json(summary),
        "accuracy.png": _plot(test, gaps, len(data.rows["test"])),
    }
    for stage, parts in logits.items():
        for part, values in parts.items():
            written[f"results/{stage}.{part}.{form}"] = _examples(data, part, values, form)
    return Outcome(_table(summary), written)


def _examples(data: Data, part: str, logits: np.ndarray, form: str) -> str | bytes:
    names = data.classes.names
    rows = [
        {"text": text, "label": names[truth]} | example(text, row, names)
        for text, truth, row in zip(data.texts(part), data.truth(part), logits, strict=True)
    ]
    if form == "jsonl":
        return "".join(map(strict_json, rows))
    table, file = need("pyarrow", "weak-to-strong").Table.from_pylist(rows), io.BytesIO()
    need("pyarrow.parquet", "weak-to-strong").write_table(table, file)
    return file.getvalue()


def _table(summary: dict[str, Any]) -> str:
    gaps = summary["gap_recovered"]
    lines = [f"{'stage':<30}{'test accuracy':>14}{'gap recovered':>15}"]
    for stage, accuracy in summary["test_accuracy"].items():
        gap = "" if stage not in gaps else "none" if gaps[stage] is None else f"{gaps[stage]:.2f}"
        lines.append(f"{stage:<30}{accuracy:>14.3f}{gap:>15}".rstrip())
    lines.append(
        f"The weak labels have an accuracy of {summary['labelled_accuracy']:.3f} "
        f"on the {summary['rows']['labelled']:,} rows that the students learn from."
    )
    if None in gaps.values():
        lines.append("The ceiling does not beat the weak model, so there is no gap to recover.")
    return "\n".join(lines)


def _plot(test: dict[str, float], gaps: dict[str, float | None], rows: int) -> bytes:
    figure = need("matplotlib.figure", "weak-to-strong").Figure(
        figsize=(7, 1.2 + 0.5 * len(test)), layout="constrained"
    )
    axes = figure.subplots()
    for place, (stage, accuracy) in enumerate(test.items()):
        error = (accuracy * (1 - accuracy) / rows) ** 0.5
        axes.errorbar(accuracy, place, xerr=error, fmt="o", color="C0" if stage in gaps else "0.3")
        gap = gaps.get(stage)
        text = f"{accuracy:.3f}" + ("" if gap is None else f", {gap:.0%} of the gap")
        axes.annotate(text, (accuracy, place), (0, 7), textcoords="offset points", ha="center")
    axes.axvspan(test[WEAK], test[CEILING], color="0.93", zorder=0)
    axes.set_yticks(range(len(test)), list(test))
    axes.set(ylim=(len(test) - 0.5, -0.8), xlabel="test accuracy, with one standard error")
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120)
    return file.getvalue()
