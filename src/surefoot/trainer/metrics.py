"""torchmetrics objects: a separate copy for each stage, fed every sample exactly once."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch

from surefoot.checkpoint.state import Entry
from surefoot.checkpoint.tree import materialise
from surefoot.data import to_device
from surefoot.errors import SurefootError
from surefoot.group import Group


def check_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not hasattr(metrics, "items") or not all(
        hasattr(metric, "metric_state") for _, metric in metrics.items()
    ):
        raise SurefootError(
            'metrics is a dict of torchmetrics objects, such as {"accuracy": BinaryAccuracy()}.'
        )
    return dict(metrics.items())


class Metrics(Entry):
    """Every process sees all outputs, in data order, so the state suits any process count."""

    def __init__(self, metrics: Mapping[str, Any], device: torch.device, group: Group) -> None:
        self._metrics = {name: copy.deepcopy(m).to(device) for name, m in metrics.items()}
        self._device, self._group = device, group
        self._updated = False
        for metric in self._metrics.values():
            for part in metric.modules():
                part.sync_on_compute = part._to_sync = part.dist_sync_on_step = False
            metric.reset()

    def update(self, outputs: list[tuple[Any, ...]]) -> None:
        if not self._metrics:
            return
        if self._group.size > 1:
            everyone = self._group.gather(to_device(outputs, "cpu"))
            outputs = to_device([each for process in everyone for each in process], self._device)
        for arguments in outputs:
            self._updated = True
            for metric in self._metrics.values():
                metric.update(*arguments)

    def take(self, *, reset: bool = True) -> dict[str, float]:
        """The values since the last reset. One with several numbers gets a key for each."""
        values: dict[str, float] = {}
        for name, metric in self._metrics.items() if self._updated else ():
            _flatten(name, metric.compute(), values)
            if reset:
                metric.reset()
        self._updated &= not reset
        return values

    def _parts(self) -> dict[str, Any]:
        return {
            f"{name}.{path}": part
            for name, metric in self._metrics.items()
            for path, part in metric.named_modules()
            if hasattr(part, "metric_state")
        }

    def capture(self) -> dict[str, Any]:
        state = {}
        for name, part in self._parts().items():
            state[name] = {"count": part._update_count, "values": dict(part.metric_state)}
            for key, value in part.metric_state.items():
                joins = getattr(part._reductions[key], "__name__", None) == "dim_zero_cat"
                if joins and _joinable(value):
                    # One tensor, not one for each step of the epoch.
                    state[name]["values"][key] = [torch.cat(value)]
        return {"updated": self._updated, "parts": state}

    def restore(self, saved: dict[str, Any]) -> None:
        self._updated = saved["updated"]
        for name, part in self._parts().items():
            part.reset()
            if name in saved["parts"]:
                part._update_count = saved["parts"][name]["count"]
                for key, value in materialise(saved["parts"][name]["values"]).items():
                    setattr(part, key, to_device(value, self._device))


def _joinable(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(each, torch.Tensor) and each.ndim for each in value)
        and len({(each.shape[1:], each.dtype) for each in value}) == 1
    )


def _flatten(name: str, value: Any, into: dict[str, float]) -> None:
    if hasattr(value, "shape") and math.prod(value.shape) != 1:
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _flatten(f"{name}/{key}", item, into)
    else:
        into[name] = float(value)
