"""Watching one step inside the model: where it stops being finite, and where its gradient is."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.data.nested import map_leaves
from surefoot.state.modules import bare_key
from surefoot.state.state import State
from surefoot.state.tensors import is_distributed, is_finite, shard_of


@dataclass(frozen=True)
class Spoiled:
    """The first module whose output was not finite."""

    name: str
    module: nn.Module
    inputs: Any
    output: Any
    micro_batch: int

    def as_json(self) -> dict[str, Any]:
        bad = next(_non_finite(self.output), torch.zeros(()))  # unless it has changed in place
        rows = bad.isfinite().reshape(len(bad), -1).all(1).tolist() if _has_rows(bad) else []
        return {
            "name": self.name,
            "type": type(self.module).__name__,
            "micro_batch": self.micro_batch,
            "inputs_finite": next(_non_finite(self.inputs), None) is None,
            "rows_finite": rows,
        }


class Probe:
    """Its hooks only read, so the step keeps its bits."""

    def __init__(self, state: State) -> None:
        self.spoiled: Spoiled | None = None
        self.gradients: dict[str, float] = {}
        self._micro_batch = 0
        self._hooks = contextlib.ExitStack()
        self._modules: dict[nn.Module, str] = {}
        for path, root in sorted(state.find(nn.Module), key=lambda item: item[0] != "model"):
            for key, module in root.named_modules():
                self._modules.setdefault(module, f"{path}.{bare_key(root, key)}".rstrip("."))
        self.model = next(iter(self._modules), None)
        for module, name in self._modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hook = module.register_forward_hook(partial(self._look, name), with_kwargs=True)
                self._hooks.enter_context(hook)
        for _, optimizer in state.find(Optimizer):
            with contextlib.suppress(AttributeError):  # a wrapper that skipped torch's __init__
                hook = optimizer.register_step_pre_hook(lambda *_: self.measure_gradients())
                self._hooks.enter_context(hook)

    def enter(self, micro_batch: int) -> None:
        self._micro_batch = micro_batch

    def _look(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.spoiled is None and next(_non_finite(output), None) is not None:
            inputs = (*args, kwargs) if kwargs else args
            self.spoiled = Spoiled(name, module, inputs, output, self._micro_batch)

    def measure_gradients(self, factor: float = 1.0) -> None:
        """The norm over each module's own parameters. Every process calls it."""
        for module, name in self._modules.items():
            grads = [p.grad for p in module.parameters(recurse=False) if p.grad is not None]
            if grads:
                self.gradients[name] = math.hypot(*map(_norm, grads)) * factor

    def close(self) -> None:
        self._hooks.close()


def _norm(gradient: Tensor) -> float:
    whole = gradient.full_tensor() if is_distributed(gradient) else gradient  # type: ignore[attr-defined]
    values = whole.coalesce().values() if whole.is_sparse else whole
    return float(torch.linalg.vector_norm(values.abs().to("cpu", torch.float64)))


def _has_rows(tensor: Tensor) -> bool:
    return tensor.ndim > 0 and tensor.layout == torch.strided and not is_distributed(tensor)


def _non_finite(value: Any) -> Iterator[Tensor]:
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    for tensor in (each for each in leaves if isinstance(each, Tensor) and not each.is_nested):
        if not all(is_finite(part) for _, part in shard_of(tensor.detach()).parts):
            yield tensor
