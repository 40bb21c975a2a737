"""Optimizers: by name, or the user's own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from surefoot.errors import SurefootError, nearest
from surefoot.trainer.naming import check_arguments, classes_of, split_name

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)
_FUSED = (torch.optim.Adam, torch.optim.AdamW)
_NO_LBFGS = (
    "LBFGS evaluates the loss several times in a step, which a Trainer does not. "
    "Use it in your own loop, with surefoot.Run."
)


@dataclass(frozen=True)
class OptimizerSpec:
    kind: Callable[..., Any]
    options: dict[str, Any] | None
    """None for the user's function, which is called as it is."""

    def build(self, model: nn.Module, parameters: list[nn.Parameter], *, fuse: bool) -> Optimizer:
        if self.options is None:
            return _checked(self.kind(list(parameters)))
        options = dict(self.options)
        if fuse and self.kind in _FUSED and _can_fuse(model, parameters, options):
            options["fused"] = True
        default = inspect.signature(self.kind).parameters.get("weight_decay")
        groups: list[dict[str, Any]] = [{"params": parameters}]
        if default is not None and options.get("weight_decay", default.default):
            exempt = no_decay(model)
            groups = [
                {"params": [p for p in parameters if p not in exempt]},
                {"params": [p for p in parameters if p in exempt], "weight_decay": 0.0},
            ]
        try:
            return self.kind([group for group in groups if group["params"]], **options)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SurefootError(f"{self.kind.__name__} refused its settings: {error}") from error


def parse_optimizer(spec: Any) -> OptimizerSpec:
    if callable(spec):
        return OptimizerSpec(spec, None)
    form = "a function of the parameters, such as lambda params: torch.optim.SGD(params, lr=0.1)"
    name, options = split_name("optimizer", spec, form)
    classes = classes_of(torch.optim, Optimizer)
    if name.lower() not in classes:
        names = [kind.__name__ for kind in classes.values()]
        raise SurefootError(f"torch.optim has no optimizer {name!r}. {nearest(name, names)}")
    kind = classes[name.lower()]
    if kind is torch.optim.LBFGS:
        raise SurefootError(_NO_LBFGS)
    check_arguments(kind, options)
    if options.get("lr") == 0:
        raise SurefootError("The learning rate is 0, so nothing would train. Set lr above 0.")
    return OptimizerSpec(kind, {k: tuple(v) if type(v) is list else v for k, v in options.items()})


def no_decay(model: nn.Module) -> set[nn.Parameter]:
    """Biases, and the weights of normalisation layers, which are known by their type."""
    exempt = set()
    for module in model.modules():
        # Libraries define their own, such as LlamaRMSNorm, without a common base class.
        names = (kind.__name__ for kind in type(module).__mro__)
        norm = isinstance(module, _NORMS) or any(name.endswith("Norm") for name in names)
        for name, parameter in module.named_parameters(recurse=False):
            if norm or "bias" in name.split("_"):
                exempt.add(parameter)
    return exempt


def _can_fuse(model: nn.Module, parameters: list[nn.Parameter], options: dict[str, Any]) -> bool:
    return (
        not options.keys() & {"fused", "foreach", "differentiable"}
        and all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in parameters)
        # The kernel walks memory in order, and is wrong where a gradient's layout differs.
        and all(p.is_contiguous() for p in parameters)
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
    )


def _checked(optimizer: Any) -> Optimizer:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SurefootError(_NO_LBFGS)
    if not isinstance(optimizer, Optimizer):
        raise SurefootError(
            f"The optimizer function returned a {type(optimizer).__qualname__}, "
            "not a torch.optim.Optimizer."
        )
    return optimizer
