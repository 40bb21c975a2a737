"""Weighted means over micro-batches and processes, the same however those are dealt out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.trainer.loss import Loss

# A name, its mean over one micro-batch, and that mean's weight. Numbers may still be tensors.
Term = tuple[str, Any, Any]


@dataclass(slots=True)
class Totals:
    """A whole batch's result."""

    means: dict[str, float]
    """The loss and the stats. Those whose weights add up to 0 are left out."""
    weight: float
    samples: int
    norm: float = 0.0
    """Of the sum of gradients, before any scaling."""
    norm_dtype: torch.dtype = torch.float32

    @property
    def loss(self) -> float | None:
        return self.means.get("loss")

    def clipping(self, scale: float, most: float | None) -> float:
        """The factor that brings the norm of `scale` times the sum down to `most`."""
        if most is None or self.norm * scale < most / 2:
            return 1.0
        # In the norm's own precision, as clip_grad_norm_ does it, so that the bits are the same.
        norm = torch.tensor(self.norm * scale, dtype=self.norm_dtype, device="cpu")
        return min(1.0, float(most / (norm + 1e-6)))


def terms_of(loss: Loss, weight: Any) -> list[Term]:
    terms: list[Term] = [("loss", loss.value.detach(), weight)]
    for name, stat in loss.stats.items() if loss.stats else ():
        value, own_weight = stat if isinstance(stat, tuple) else (stat, weight)
        if value is not None and name != "loss":  # FunASR's models repeat the loss there
            terms.append((name, value.detach() if isinstance(value, Tensor) else value, own_weight))
    return terms


def read(terms: list[Term], norm: Tensor | float = 0.0) -> tuple[list[Term], float]:
    """The terms and a norm as floats, with one wait for the device."""
    if not all(v.is_cpu for _, v, _ in terms if isinstance(v, Tensor)):
        terms, norm = _to_host(terms, norm)
    numbers = [(name, number(name, value), _weight(name, weight)) for name, value, weight in terms]
    return numbers, float(norm)


def _to_host(terms: list[Term], norm: Tensor | float) -> tuple[list[Term], Any]:
    devices = set()

    def start(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_cuda):
            return value
        devices.add(value.device)  # which need not be the current one
        return value.detach().to("cpu", non_blocking=True)

    copies = [(name, start(value), start(weight)) for name, value, weight in terms], start(norm)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return copies


def number(name: str, value: Any) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise SurefootError(
            f"{name} must be one number, not a {type(value).__qualname__}{shape}."
        ) from None


def _weight(name: str, value: Any) -> float:
    weight = number(f"The weight of {name}", value) if type(value) is not int else value
    if weight < 0:
        raise SurefootError(f"The weight of {name} is {weight}. Weights must be 0 or more.")
    return weight


def combine(terms: Sequence[Term], samples: int) -> Totals:
    by_name: dict[str, list[tuple[float, float]]] = {}
    for name, value, weight in terms:
        if weight != 0:  # a mean of nothing is often NaN, and adds nothing
            by_name.setdefault(name, []).append((value, weight))
    means, loss_weight = {}, 0.0
    for name, pairs in by_name.items():
        means[name], total = pairs[0] if len(pairs) == 1 else _mean(pairs)
        if name == "loss":
            loss_weight = total
    return Totals(means, loss_weight, samples)


def _mean(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    products = [value * weight for value, weight in pairs]
    if not all(map(math.isfinite, products)):
        return sum(products), sum(weight for _, weight in pairs)
    # fsum rounds once, so the order of the terms makes no difference.
    total = math.fsum(weight for _, weight in pairs)
    return math.fsum(products) / total, total
