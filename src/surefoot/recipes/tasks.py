"""Classification and regression: each one's targets, loss, metrics and predictions."""

import logging
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch.nn import functional as F

import surefoot
from surefoot.errors import SurefootError, need
from surefoot.recipes import files
from surefoot.recipes.files.rows import named
from surefoot.recipes.files.splits import classes_of

log = logging.getLogger("surefoot")


class Classification:
    name: ClassVar[str] = "classification"
    best: ClassVar[str] = "max:accuracy"

    def __init__(self, classes: list[str]) -> None:
        self.classes = files.Classes(classes)
        self.outputs = len(classes)

    def target(self, label: Any) -> float:
        return self.classes.index(label)

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> surefoot.Loss:
        return surefoot.Loss(F.cross_entropy(logits, targets), outputs=(logits.detach(), targets))

    def metrics(self) -> dict[str, Any]:
        torchmetrics = need("torchmetrics", "metrics")
        return {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=self.outputs)}

    def prediction(self, output: torch.Tensor) -> dict[str, Any]:
        names = self.classes.names
        probabilities = dict(zip(names, output.softmax(-1).tolist(), strict=True))
        return {"prediction": names[int(output.argmax())], "probabilities": probabilities}

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes.names}


@dataclass(frozen=True)
class Regression:
    """The model predicts standard scores, so that one learning rate suits labels in any unit."""

    name: ClassVar[str] = "regression"
    best: ClassVar[str] = "max:spearman"
    outputs: ClassVar[int] = 1

    mean: float
    deviation: float

    def target(self, label: Any) -> float:
        return (label - self.mean) / self.deviation

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> surefoot.Loss:
        scores, targets = outputs[:, 0], targets.float()
        # No metric depends on the mean, and adding a large one would cost fp32 its digits.
        in_units = (scores.detach() * self.deviation, targets * self.deviation)
        return surefoot.Loss(F.mse_loss(scores, targets), outputs=in_units)

    def metrics(self) -> dict[str, Any]:
        torchmetrics = need("torchmetrics", "metrics")
        with warnings.catch_warnings():
            # It warns that it keeps every prediction: eight bytes a row.
            warnings.simplefilter("ignore", UserWarning)
            spearman = torchmetrics.SpearmanCorrCoef()
        return {
            "spearman": spearman,
            "pearson": torchmetrics.PearsonCorrCoef(),
            "r2": _r2(torchmetrics),
            "rmse": torchmetrics.MeanSquaredError(squared=False),
        }

    def prediction(self, output: torch.Tensor) -> dict[str, Any]:
        return {"prediction": float(output) * self.deviation + self.mean}

    def describe(self) -> dict[str, Any]:
        return {"mean": self.mean, "deviation": self.deviation}


def _r2(torchmetrics: Any) -> Any:
    """torchmetrics' own raises on a single row, which a small file's validation split can be."""

    class R2(torchmetrics.R2Score):
        def compute(self) -> torch.Tensor:
            return super().compute() if self.total > 1 else torch.tensor(torch.nan)

    return R2()


Task = Classification | Regression


def read_task(
    read: Callable[[Literal["label", "number"]], files.Splits], asked: str
) -> tuple[files.Splits, Task]:
    """The rows and their task. `read` takes the label column's kind; `asked` may be "auto"."""
    if asked != "regression":
        splits = read("label")
        if asked == "classification" or not files.is_regression(splits.rows):
            return splits, Classification(classes_of(splits).names)
        log.info("The labels are measurements, so the task is regression.")
    splits = read("number")
    labels = [row["label"] for row in splits.train]
    if len(set(labels)) == 1:
        raise SurefootError(
            f"Every training label is {labels[0]:g}, so there is nothing to learn. "
            f"Check the label column of {named(splits.train)}."
        )
    return splits, Regression(statistics.fmean(labels), statistics.pstdev(labels))


def continued(task: Task, earlier: dict[str, Any] | None) -> Task:
    """The earlier task, with its units and its order of classes, if it has the same outputs."""
    classes = task.describe().get("classes", ())
    if earlier is not None and sorted(earlier.get("classes", ())) == sorted(classes):
        return restore(earlier)
    return task


def restore(description: dict[str, Any]) -> Task:
    return Classification(**description) if "classes" in description else Regression(**description)
