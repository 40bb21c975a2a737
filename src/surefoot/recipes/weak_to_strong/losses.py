"""The three losses. Each is the cross-entropy against a target that carries no gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

import surefoot
from surefoot.recipes.weak_to_strong.settings import Confidence, LossName


def product_target(logits: Tensor, labels: Tensor) -> Tensor:
    # In logarithms: where model and label are both sure and disagree, the product is 0 / 0.
    return (logits + labels.log()).softmax(-1)


def confidence_target(logits: Tensor, labels: Tensor, weight: float) -> Tensor:
    """The labels, mixed with predictions that are hardened to the labels' class balance."""
    first = logits.softmax(-1)[:, 0]
    threshold = torch.quantile(first, labels[:, 1].mean().clamp(0, 1))
    hardened = torch.stack([first >= threshold, first < threshold], dim=1)
    return (1 - weight) * labels + weight * hardened


def confidence_weight(progress: float, settings: Confidence) -> float:
    if progress > settings.warmup or not settings.warmup:
        return settings.weight
    if settings.ramp == "original":
        return settings.weight * progress
    return settings.weight * progress / settings.warmup


@dataclass(frozen=True)
class Objective:
    """The loss of a whole batch. Validation is always cross-entropy on the true labels."""

    name: LossName
    confidence: Confidence

    def __call__(self, logits: Tensor, labels: Tensor, info: surefoot.Info) -> surefoot.Loss:
        logits, labels = logits.float(), labels.float()
        target = self.target(logits.detach(), labels, info.progress) if info.training else labels
        stats = {
            "accuracy": (logits.argmax(-1) == labels.argmax(-1)).float().mean(),
            "progress": info.progress if info.training else None,
        }
        return surefoot.Loss(F.cross_entropy(logits, target), stats=stats)

    def target(self, logits: Tensor, labels: Tensor, progress: float) -> Tensor:
        if self.name == "product":
            return product_target(logits, labels)
        if self.name == "confidence":
            return confidence_target(logits, labels, confidence_weight(progress, self.confidence))
        return labels
