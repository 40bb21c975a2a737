"""Classification and regression: each one's targets, loss, metrics and predictions."""

import statistics
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F

import surefoot
from surefoot.errors import need
from surefoot.recipes import files


class Classification:
    name: ClassVar[str] = "classification"
    best: ClassVar[str] = "max:accuracy"

    def __init__(self, classes: list[str]) -> None:
        self.classes = files.Classes(classes)
        self.outputs = len(classes)

    def target(self, label: Any) -> float:
        return self.classes.index(label)

    def loss(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> surefoot.Loss:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        return surefoot.Loss(F.cross_entropy(logits, targets), outputs=(logits.detach(), targets))

    def metrics(self) -> dict[str, Any]:
        torchmetrics = need("torchmetrics", "protein")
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

    def loss(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> surefoot.Loss:
        scores, targets = model(batch["tokens"], batch["mask"])[:, 0], batch["targets"].float()
        # Neither metric depends on the mean, and adding a large one would cost fp32 its digits.
        in_units = (scores.detach() * self.deviation, targets * self.deviation)
        return surefoot.Loss(F.mse_loss(scores, targets), outputs=in_units)

    def metrics(self) -> dict[str, Any]:
        torchmetrics = need("torchmetrics", "protein")
        with warnings.catch_warnings():
            # It warns that it keeps every prediction: eight bytes a row.
            warnings.simplefilter("ignore", UserWarning)
            spearman = torchmetrics.SpearmanCorrCoef()
        return {"spearman": spearman, "rmse": torchmetrics.MeanSquaredError(squared=False)}

    def prediction(self, output: torch.Tensor) -> dict[str, Any]:
        return {"prediction": float(output) * self.deviation + self.mean}

    def describe(self) -> dict[str, Any]:
        return {"mean": self.mean, "deviation": self.deviation}


Task = Classification | Regression


def task_of(splits: files.Splits, classes: files.Classes | None) -> Task:
    if classes is not None:
        return Classification(classes.names)
    labels = [row["label"] for row in splits.train]
    return Regression(statistics.fmean(labels), statistics.pstdev(labels))


def restore(description: dict[str, Any]) -> Task:
    return Classification(**description) if "classes" in description else Regression(**description)
