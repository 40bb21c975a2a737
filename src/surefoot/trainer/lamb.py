"""LAMB, from You et al., "Large Batch Optimization for Deep Learning" (2020), algorithm 2."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class LAMB(Optimizer):
    """AdamW's direction, scaled for each tensor to `lr` times the norm of its weights."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or [0 <= beta < 1 for beta in betas] != [True, True]:
            raise ValueError("lr, eps and weight_decay must be 0 or more, and both betas below 1")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)

    def _update(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weights], group["betas"]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights)
            )
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
        direction = mean / ((square / (1 - beta2 ** state["step"])).sqrt() + group["eps"])
        direction.add_(weights, alpha=group["weight_decay"])
        size, length = weights.square().sum().sqrt(), direction.square().sum().sqrt()
        # Weights that begin at 0 must be able to leave it. `where` does not wait for a GPU.
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
        weights.sub_(direction.mul_(trust), alpha=group["lr"])
