"""Which parameter each position of an old optimizer's state stands for.

An old file numbers its parameters group by group. The numbers are read by the grouping that its
trainer is known to use, else by the usual ones, and a reading counts only if every shape fits.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from surefoot.errors import SurefootError

_TRANSFORMERS_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)")
WAY_OUT = "or import the checkpoint again with --no-optimizer (optimizer=False)"


@dataclass(frozen=True)
class Parameter:
    name: str
    """In the live model."""
    key: str
    """In the old file."""
    shape: tuple[int, ...]
    trainable: bool
    layer: str
    """The class of the module that holds it."""
    spare: bool = False
    """Whether only the old model has it. It then fits only a position that never trained."""


Groups = list[list[Parameter]]
Rule = Callable[[Sequence[Parameter]], Groups]
Binding = dict[Any, str]


def _split(no_decay: Callable[[Parameter], bool], *, by_key: bool = False) -> Rule:
    def rule(parameters: Sequence[Parameter]) -> Groups:
        ordered = sorted(parameters, key=lambda p: p.key) if by_key else parameters
        return [[p for p in ordered if not no_decay(p)], [p for p in ordered if no_decay(p)]]

    return rule


RULES: dict[str, Rule] = {
    "one": lambda parameters: [list(parameters)],
    "by name": _split(lambda p: "bias" in p.key or "LayerNorm.weight" in p.key),
    "transformers": _split(
        lambda p: p.layer == "LayerNorm" or bool(_TRANSFORMERS_NO_DECAY.search(p.key.lower()))
    ),
    "by rank": _split(lambda p: len(p.shape) < 2),
    # minGPT's, which sorts the names.
    "by layer": _split(
        lambda p: p.key.endswith("bias") or p.layer in ("LayerNorm", "Embedding"), by_key=True
    ),
}


def bind(
    olds: Mapping[str, Any],
    lives: Mapping[str, list[list[str]]],
    parameters: Sequence[Parameter],
    known: Sequence[str],
) -> dict[str, tuple[str, Binding]]:
    """For each live optimizer that takes an old one: its role, and each position's name.

    `lives` has the names in each live group. `parameters` are in the old model's order.
    """
    bound: dict[str, tuple[str, Binding]] = {}
    for role, old in olds.items():
        label = f"old {role} optimizer" if role else "old optimizer"
        paths = _playing(role, lives, len(olds))
        fits = {path: _readings(old, role, lives[path], parameters, known) for path in paths}
        distinct = {tuple(_stateful(old, each)) for found in fits.values() for each in found}
        if not distinct:
            sizes = [len(group["params"]) for group in old["param_groups"]]
            built = "; ".join(f"{path} has {[len(g) for g in lives[path]]}" for path in paths)
            raise SurefootError(
                f"The {label}'s state does not fit: its groups hold {sizes} parameters ({built}), "
                "and no known grouping of the model's parameters has their shapes. Build the "
                f"optimizer with the groups that the old script had, {WAY_OUT}."
            )
        takers = [path for path in paths if fits[path]]
        if len(distinct) > 1 or bound.keys() & takers:
            raise SurefootError(
                f"The {label}'s state fits this run's parameters in more than one way, and "
                "surefoot does not guess. Give the run one optimizer for each old one, in the same "
                f"order and over the same parameters, {WAY_OUT}."
            )
        bound |= {path: (role, fits[path][0]) for path in takers}
    return bound


def _playing(role: str, lives: Mapping[str, list[list[str]]], count: int) -> list[str]:
    """The live optimizers that an old one may be, by its number or its name."""
    paths = list(lives)
    if role.isdecimal():
        return [paths[int(role)]] if len(paths) == count else paths
    by_parameters = [
        path
        for path in paths
        if all(role in name.split(".") for group in lives[path] for name in group)
    ]
    return by_parameters or [path for path in paths if role in path.lower()] or paths


def _readings(
    old: Any,
    role: str,
    live: list[list[str]],
    parameters: Sequence[Parameter],
    known: Sequence[str],
) -> list[Binding]:
    held = {name for group in live for name in group}
    scopes = [list(parameters), [p for p in parameters if p.name in held or p.spare]]
    if role:
        scopes.append([p for p in parameters if role in p.key.split(".")])
    scopes += [[p for p in scope if p.trainable] for scope in scopes]
    by_name = {p.name: p for p in parameters}
    named = [group.get("param_names") for group in old["param_groups"]]

    def by_rules(names: Sequence[str]) -> list[Groups]:
        return [RULES[name](scope) for name in names if name in RULES for scope in scopes]

    def in_order_of_trust() -> Iterator[list[Groups]]:
        if all(names and by_name.keys() >= set(names) for names in named):
            yield [[[by_name[name] for name in names] for names in named]]
            return
        yield by_rules(known)
        # The run's own groups are what load_state_dict would go by.
        own = (
            [[[by_name[name] for name in group] for group in live]] if held <= set(by_name) else []
        )
        yield own + by_rules([name for name in RULES if name != "by layer"])
        yield by_rules(["by layer"])

    for candidates in in_order_of_trust():
        found = (_fit(old, groups) for groups in candidates)
        if fitting := [each for each in found if each and held.intersection(each.values())]:
            return fitting
    return []


def _fit(old: Any, groups: Groups) -> Binding | None:
    positions = [group["params"] for group in old["param_groups"] if group["params"]]
    groups = [group for group in groups if group]
    if list(map(len, positions)) != list(map(len, groups)):
        return None
    binding = {}
    for indexes, group in zip(positions, groups, strict=True):
        for index, parameter in zip(indexes, group, strict=True):
            state = old["state"].get(index, {})
            if (parameter.spare and state) or not _state_suits(state, parameter.shape):
                return None
            binding[index] = parameter.name
    return binding


def _state_suits(state: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    # Quantised state is a code for each weight, beside a table and scales of shapes of their own.
    codes = [v for v in state.values() if getattr(v, "dtype", None) in (torch.uint8, torch.int8)]
    if codes:
        return all(tuple(each.shape) in (shape, (math.prod(shape),)) for each in codes)
    return all(_suits(key, value, shape) for key, value in state.items())


def _suits(key: str, value: Any, shape: tuple[int, ...]) -> bool:
    found = tuple(getattr(value, "shape", ()))
    if key == "step" or found in ((), shape):
        return True
    # Adafactor keeps a matrix's rows and columns apart.
    if "row" in key:
        return found in (shape[:-1], (*shape[:-1], 1))
    return "col" in key and found in ((*shape[:-2], *shape[-1:]), (*shape[:-2], 1, *shape[-1:]))


def _stateful(old: Any, binding: Binding) -> Iterator[str]:
    return (name for index, name in binding.items() if index in old["state"])
