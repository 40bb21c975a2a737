"""What a model learns from labels: each task's targets, loss, metrics and predictions."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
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

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> surefoot.Loss:
        targets = targets.long()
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


def area_under_roc(classes: int) -> Any:
    """A metric on logits: the mean AUC of the classes that occur, or NaN if only one does."""
    torchmetrics: Any = need("torchmetrics", "metrics")

    class AUC(torchmetrics.classification.MulticlassAUROC):
        def update(self, logits: torch.Tensor, targets: torch.Tensor) -> None:
            # torchmetrics takes a batch of logits between 0 and 1 for probabilities.
            super().update(logits.float().softmax(dim=-1), targets)

        def compute(self) -> torch.Tensor:
            with warnings.catch_warnings():
                # It warns of each absent class, and scores it 0.
                warnings.simplefilter("ignore", UserWarning)
                by_class = super().compute()
            present = torchmetrics.utilities.dim_zero_cat(self.target).unique()
            return by_class[present].mean() if len(present) > 1 else torch.tensor(torch.nan)

    return AUC(classes, average="none")


Single = Classification | Regression


class Several:
    """A task for each column of labels. A blank cell has the target NaN, and teaches nothing.

    Two classes take one output, the second one's logit, as in transformers' multi-label models.
    """

    name: ClassVar[str] = "several labels"

    def __init__(self, columns: Mapping[str, Single]) -> None:
        self.columns = dict(columns)
        self._widths = [1 if task.outputs == 2 else task.outputs for task in columns.values()]
        self.outputs = sum(self._widths)
        only_classes = all(isinstance(task, Classification) for task in columns.values())
        self.best = "max:auc" if only_classes else "min:loss"

    def target(self, labels: Mapping[str, Any]) -> list[float]:
        return [
            math.nan if labels[name] is None else float(task.target(labels[name]))
            for name, task in self.columns.items()
        ]

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> surefoot.Loss:
        """The mean over the cells that are filled in."""
        total = outputs.sum() * 0
        for task, own, known in self.by_column(outputs, targets):
            total = total + task.loss(own, known).value * len(known)
        cells = (~targets.isnan()).sum()
        mean = total / cells.clamp(min=1)
        return surefoot.Loss(mean, weight=cells, outputs=(outputs.detach(), targets))

    def by_column(
        self, outputs: torch.Tensor, targets: torch.Tensor
    ) -> list[tuple[Single, torch.Tensor, torch.Tensor]]:
        """The task, outputs and targets of each column with labels, without its blank rows."""
        parts = zip(self.columns.values(), self._apart(outputs), targets.T, strict=True)
        filled = ((task, own, known, ~known.isnan()) for task, own, known in parts)
        return [(task, own[at], known[at]) for task, own, known, at in filled if at.any()]

    def _apart(self, outputs: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(self.columns.values(), outputs.split(self._widths, dim=-1), strict=True)
        return [F.pad(own, (task.outputs - own.shape[-1], 0)) for task, own in parts]

    def metrics(self) -> dict[str, Any]:
        names = (name for task in self.columns.values() for name in with_auc(task))
        return {name: _mean_over_columns(self.by_column, name) for name in names}

    def prediction(self, output: torch.Tensor) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for (name, task), own in zip(self.columns.items(), self._apart(output), strict=True):
            for key, value in task.prediction(own).items():
                merged.setdefault(key, {})[name] = value
        return merged

    def describe(self) -> dict[str, Any]:
        return {"columns": [[name, task.describe()] for name, task in self.columns.items()]}


def with_auc(task: "Task") -> dict[str, Any]:
    """The task's metrics, and the AUC too if it is a classification."""
    auc = {"auc": area_under_roc(task.outputs)} if isinstance(task, Classification) else {}
    return auc | task.metrics()


def _mean_over_columns(by_column: Callable[..., Any], name: str) -> Any:
    """The mean of one metric, over the columns for which it is defined."""
    torchmetrics: Any = need("torchmetrics", "metrics")

    class Mean(torchmetrics.Metric):
        def __init__(self) -> None:
            super().__init__()
            self.add_state("outputs", [], dist_reduce_fx="cat")
            self.add_state("targets", [], dist_reduce_fx="cat")

        def update(self, outputs: torch.Tensor, targets: torch.Tensor) -> None:
            self.outputs.append(outputs.float())
            self.targets.append(targets)

        def compute(self) -> torch.Tensor:
            joined = map(torchmetrics.utilities.dim_zero_cat, (self.outputs, self.targets))
            scores = [math.nan]
            for task, outputs, targets in by_column(*(each.cpu() for each in joined)):
                if (metric := with_auc(task).get(name)) is not None:
                    metric.distributed_available_fn = lambda: False  # it has every sample already
                    metric.update(*task.loss(outputs, targets).outputs)
                    scores.append(float(metric.compute()))
            return torch.tensor(scores).nanmean()

    return Mean()


@dataclass(frozen=True)
class PerToken:
    """One task, with a label for each token. A token without one has the target NaN."""

    name: ClassVar[str] = "per-residue"

    each: Single

    @property
    def outputs(self) -> int:
        return self.each.outputs

    @property
    def best(self) -> str:
        return self.each.best

    def target(self, labels: list[Any]) -> list[float]:
        return [math.nan if label is None else float(self.each.target(label)) for label in labels]

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> surefoot.Loss:
        known = ~targets.isnan()
        loss = self.each.loss(outputs[known], targets[known])
        return surefoot.Loss(loss.value, weight=known.sum(), outputs=loss.outputs)

    def metrics(self) -> dict[str, Any]:
        return self.each.metrics()

    def prediction(self, output: torch.Tensor) -> dict[str, Any]:
        tokens = [self.each.prediction(each) for each in output]
        return {key: [token[key] for token in tokens] for key in tokens[0]}

    def describe(self) -> dict[str, Any]:
        return {"each": self.each.describe()}


Task = Single | Several | PerToken


def continued(task: Task, earlier: dict[str, Any] | None) -> Task:
    """The earlier task, with its units and its order of classes, if it has the same outputs."""
    if earlier is not None and _outputs(earlier) == _outputs(task.describe()):
        return restore(earlier)
    return task


def in_order_of(task: Task, earlier: dict[str, Any] | None) -> Task:
    """`task` in its own units, with an earlier task's order of outputs if they are the same."""
    theirs = continued(task, earlier)
    if isinstance(theirs, Several) and isinstance(task, Several):
        columns = theirs.columns.items()
        return Several({k: task.columns[k] if v.outputs == 1 else v for k, v in columns})
    return task if theirs.outputs == 1 else theirs


def _outputs(description: dict[str, Any]) -> Any:
    """What a task's outputs stand for, whatever their units and the order of classes."""
    if "columns" in description:
        return {name: _outputs(each) for name, each in description["columns"]}
    if "each" in description:
        return (_outputs(description["each"]),)
    return sorted(description.get("classes", ()))


def restore(description: dict[str, Any]) -> Task:
    if "columns" in description:
        return Several({name: _single(each) for name, each in description["columns"]})
    return PerToken(_single(description["each"])) if "each" in description else _single(description)


def _single(description: dict[str, Any]) -> Single:
    return Classification(**description) if "classes" in description else Regression(**description)


def units(task: Task) -> tuple[torch.Tensor, torch.Tensor]:
    """For each output, the factor and the shift that put it in its label's units."""
    if isinstance(task, PerToken):
        return units(task.each)
    if isinstance(task, Several):
        parts = [units(each) for each in task.columns.values()]
        kept = [[x[:1] if len(x) == 2 else x for x in part] for part in parts]
        return torch.cat([factor for factor, _ in kept]), torch.cat([shift for _, shift in kept])
    factor, shift = (task.deviation, task.mean) if isinstance(task, Regression) else (1.0, 0.0)
    ones = torch.ones(task.outputs, dtype=torch.float64)
    return factor * ones, shift * ones


@torch.no_grad()
def convert_units(head: Any, old: Task, new: Task | None) -> None:
    """Make a linear `head` that was trained in `old` units predict in `new`, or the labels' own."""
    factor, shift = units(old)
    if new is not None:
        deviation, mean = units(new)
        factor, shift = factor / deviation, (shift - mean) / deviation
    head.weight.mul_(factor[:, None].to(head.weight))
    head.bias.mul_(factor.to(head.bias)).add_(shift.to(head.bias))
