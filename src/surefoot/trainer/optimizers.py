"""Optimizers: by name, or the user's own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from surefoot import _torch
from surefoot.errors import SurefootError, nearest
from surefoot.state.modules import bare_key
from surefoot.trainer.lamb import LAMB
from surefoot.trainer.naming import check_arguments, classes_of, function_in, is_list, split_name

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _torch.RunningNorm)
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

    @property
    def is_users(self) -> bool:
        return self.options is None

    def build(self, model: nn.Module, parameters: list[nn.Parameter], *, fuse: bool) -> Optimizer:
        if self.options is None:
            return _checked(self.kind(list(parameters)))
        if self.kind is torch.optim.Muon and (others := {p for p in parameters if p.ndim != 2}):
            name = next(bare_key(model, key) for key, p in model.named_parameters() if p in others)
            raise SurefootError(
                f"Muon trains only matrices, and there are other parameters, such as {name}. "
                'Give those a second optimizer: optimizer=["Muon", "AdamW"].'
            )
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


@dataclass(frozen=True)
class SharedSpec:
    """Several optimizers, each with its patterns. The first that matches a name takes it."""

    shares: Sequence[tuple[Sequence[str], OptimizerSpec]]

    @property
    def is_users(self) -> bool:
        return any(spec.is_users for _, spec in self.shares)

    def build(self, model: nn.Module, parameters: list[nn.Parameter], *, fuse: bool) -> Optimizer:
        names = {parameter: bare_key(model, key) for key, parameter in model.named_parameters()}
        left = {parameter: names[parameter] for parameter in parameters}
        built: list[Optimizer] = []
        for patterns, spec in self.shares:
            muon = spec.kind is torch.optim.Muon
            mine = [
                parameter
                for parameter, name in left.items()
                if any(fnmatchcase(name, pattern) for pattern in patterns)
                if parameter.ndim == 2 or not muon
            ]
            if not mine:
                raise SurefootError(
                    f"Optimizer {len(built) + 1} of the list has nothing to train: no "
                    f"{'matrix' if muon else 'parameter'} that is left matches {list(patterns)}. "
                    f"Those left are: {_some(left)}."
                )
            for pattern in patterns:
                if not any(fnmatchcase(name, pattern) for name in names.values()):
                    raise SurefootError(
                        f"No parameter of the model matches {pattern!r}, a pattern of optimizer "
                        f"{len(built) + 1} of the list. The model has: {_some(names)}."
                    )
            built.append(spec.build(model, mine, fuse=fuse))
            for parameter in mine:
                del left[parameter]
        if left:
            raise SurefootError(
                f"No optimizer of the list takes {_some(left)}. "
                'End the list with one that has no "parameters", which takes the rest.'
            )
        return Combined.of(built)


def _some(names: Mapping[Any, str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(list(names.values())[:8]) + more or "none"


def parse_optimizer(spec: Any) -> OptimizerSpec | SharedSpec:
    if is_list(spec) and spec:
        return SharedSpec([_share(each) for each in spec])
    return _single(spec)


def _share(spec: Any) -> tuple[Sequence[str], OptimizerSpec]:
    rest = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    given = rest.pop("parameters", "*")
    patterns = list(given) if is_list(given) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise SurefootError(
            f'An optimizer\'s "parameters" are patterns of names, like "blocks.*", not {given!r}.'
        )
    return patterns, _single(rest)


def _single(spec: Any) -> OptimizerSpec:
    if function := function_in(spec):
        return OptimizerSpec(function, None)
    form = "a function of the parameters, such as lambda params: torch.optim.SGD(params, lr=0.1)"
    name, options = split_name("optimizer", spec, form)
    classes = classes_of(torch.optim, Optimizer) | {"lamb": LAMB}
    if name.lower() not in classes:
        names = [kind.__name__ for kind in classes.values()]
        raise SurefootError(f"torch.optim has no optimizer {name!r}. {nearest(name, names)}")
    kind = classes[name.lower()]
    if kind is torch.optim.LBFGS:
        raise SurefootError(_NO_LBFGS)
    check_arguments(kind, options)
    if options.get("lr") == 0:
        raise SurefootError("The learning rate is 0, so nothing would train. Set lr above 0.")
    return OptimizerSpec(kind, {k: tuple(v) if is_list(v) else v for k, v in options.items()})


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


class Combined(Optimizer):
    """It holds all groups and state, so schedules and checkpoints see an ordinary optimizer."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        # Schedules ask which options there are. Each group already has its own values of them.
        shared = {
            option: value
            for option, value in members[0].defaults.items()
            if all(option in member.defaults for member in members)
        }
        super().__init__([group for member in members for group in member.param_groups], shared)
        self._members = members
        for member in members:
            self.state.update(member.state)

    @staticmethod
    def of(members: Sequence[Optimizer]) -> "Combined":
        """A class's name is what a resume compares, and what tells a branch whose state fits."""
        name = "+".join(type(member).__name__ for member in members)
        return type(name, (Combined,), {})(members)

    def members(self) -> Sequence[Optimizer]:
        """Each with its share of the groups and the state, which a restore replaces."""
        groups = iter(self.param_groups)
        for member in self._members:
            member.param_groups = [next(groups) for _ in member.param_groups]
            member.state = self.state
        return self._members

    def step(self) -> None:  # type: ignore[override]
        for member in self.members():
            member.step()


def members(optimizer: Optimizer) -> Sequence[Optimizer]:
    return optimizer.members() if isinstance(optimizer, Combined) else [optimizer]
