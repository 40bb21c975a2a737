"""torchmetrics objects: a separate copy for each stage, fed every sample exactly once."""

import copy
import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from surefoot.data import to_device
from surefoot.errors import SurefootError
from surefoot.group import Group
from surefoot.state.metric_states import load, reduction, state_of
from surefoot.state.state import Entry
from surefoot.state.tree import materialise


def check_metrics(metrics: Any) -> dict[str, Any]:
    """The metrics by name, with collections opened."""
    if metrics is None:
        return {}
    if not hasattr(metrics, "items"):
        raise SurefootError(
            'metrics is a dict of torchmetrics objects, such as {"accuracy": BinaryAccuracy()}, '
            "or a MetricCollection."
        )
    found = {}
    for name, metric in metrics.items():
        if hasattr(metric, "metric_state") and not hasattr(metric, "compute_groups"):
            found[name] = metric
        else:
            found |= {f"{name}/{key}": each for key, each in check_metrics(metric or ()).items()}
    return found


class Metrics(Entry):
    """Most metrics add up or list what they are given. Each process then feeds its own copy, and
    the states are merged to compute. Any other is fed all processes' outputs, in data order."""

    def __init__(
        self, metrics: Mapping[str, Any], device: torch.device, group: Group, *, in_order: bool
    ) -> None:
        """`in_order`: no value's bits may depend on the number of processes."""
        self._metrics = {name: copy.deepcopy(m).to(device) for name, m in metrics.items()}
        self._device, self._group = device, group
        merges = group.size > 1 and not in_order
        self._apart = {name: m for name, m in self._metrics.items() if merges and _can_merge(m)}
        self._together = {name: m for name, m in self._metrics.items() if name not in self._apart}
        self._everyone: list[dict[str, Any]] = []  # by process, the states of those that are apart
        for metric in self._metrics.values():
            for part in metric.modules():
                part.sync_on_compute = part._to_sync = part.dist_sync_on_step = False
            metric.reset()

    def update(self, outputs: list[tuple[Any, ...]]) -> None:
        _feed(self._apart, outputs)
        if self._together and self._group.size > 1:
            everyone = self._group.gather(to_device(outputs, "cpu"))
            outputs = to_device([each for process in everyone for each in process], self._device)
        _feed(self._together, outputs)

    def take(self, *, reset: bool = True) -> dict[str, float]:
        """The values since the last reset. One with several numbers gets a key for each."""
        self.gather()
        # The first process has had samples whenever any has.
        values = self._group.first(self._computed) if self._apart else self._computed()
        for metric in self._metrics.values() if reset else ():
            metric.reset()
        return values

    def _computed(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, metric in self._metrics.items():
            if name in self._apart:
                metric = copy.deepcopy(metric)
                _load(metric, [states[f"{name}."] for states in self._everyone])
            if any(part._update_count for part in _parts({name: metric}).values()):
                _flatten(name, metric.compute(), values)
        return values

    def gather(self) -> None:
        if self._apart:
            self._everyone = self._group.gather(to_device(_states(self._apart), "cpu"))

    def capture(self) -> dict[str, Any]:
        # Not merged: the bits of a sum would then depend on when the saves came.
        return {"parts": _states(self._together), "processes": self._everyone}

    def restore(self, saved: dict[str, Any]) -> None:
        apart, everyone = _parts(self._apart), [saved["parts"], *saved["processes"]]
        for name, part in _parts(self._metrics).items():
            states = [states[name] for states in everyone if name in states]
            mine = states[self._group.rank :: self._group.size] if name in apart else states
            _load(part, materialise(mine))


def _load(part: Any, states: list[dict[str, Any]]) -> None:
    """Give a metric the sum of some states."""
    part.reset()
    keys = states[0]["values"] if states else ()
    values = {key: reduce(operator.add, (each["values"][key] for each in states)) for key in keys}
    load(part, sum(each["count"] for each in states), values)


def _feed(metrics: Mapping[str, Any], outputs: list[tuple[Any, ...]]) -> None:
    for metric in metrics.values():
        for arguments in outputs:
            metric.update(*arguments)


def _parts(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Each metric, and those that it wraps."""
    return {
        f"{name}.{path}": part
        for name, metric in metrics.items()
        for path, part in metric.named_modules()
        if hasattr(part, "metric_state")
    }


def _states(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state_of(part) for name, part in _parts(metrics).items()}


def _can_merge(metric: Any) -> bool:
    """Whether `+` on the states of two copies gives the state of one that was fed everything."""
    if metric.full_state_update or len(_parts({"": metric})) > 1:
        return False
    return all(
        reduction(metric, key) == "dim_zero_cat"
        if isinstance(start, list)
        else reduction(metric, key) == "dim_zero_sum" and not start.any()
        for key, start in metric._defaults.items()
    )


def _flatten(name: str, value: Any, into: dict[str, float]) -> None:
    if hasattr(value, "shape") and math.prod(value.shape) != 1:
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _flatten(f"{name}/{key}", item, into)
    else:
        into[name] = float(value)
