"""What torchmetrics objects have counted so far, which their `state_dict` leaves out.

It is kept beside the entries, so that a model that holds metrics keeps its own keys.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.data import to_device
from surefoot.state import modules
from surefoot.state.tree import materialise

ENTRY = "_torchmetrics"

Modules = Iterable[tuple[str, nn.Module]]


def capture(found: Modules) -> dict[str, Any]:
    state = {}
    for name, metric in _metrics(found):
        # Some wrappers keep a count in a plain attribute, as MinMaxMetric and Running do.
        public = {key: value for key, value in vars(metric).items() if not key.startswith("_")}
        values: dict[str, Any] = {k: v for k, v in public.items() if isinstance(v, Tensor)}
        values |= {key: value for key, value in vars(metric).items() if key == "_num_vals_seen"}
        state[name] = state_of(metric)
        state[name]["values"] = values | state[name]["values"]
    return state


def state_of(metric: Any) -> dict[str, Any]:
    """Its states. A list that it will join is one tensor, not one for each step of the epoch."""
    values = dict(metric.metric_state)
    for key, value in values.items():
        if reduction(metric, key) == "dim_zero_cat" and _joinable(value):
            values[key] = [torch.cat(value)]
    return {"count": metric._update_count, "values": values}


def load(metric: Any, count: int, values: Mapping[str, Any]) -> None:
    metric._update_count, metric._computed = count, None
    for key, value in values.items():
        setattr(metric, key, to_device(value, metric.device))


def reduction(metric: Any, key: str) -> str | None:
    return getattr(metric._reductions[key], "__name__", None)


def restore(found: Modules, saved: Mapping[str, Any]) -> None:
    for name, metric in _metrics(found):
        if name in saved:
            load(metric, saved[name]["count"], materialise(saved[name]["values"]))


def missing(found: Modules, saved: Mapping[str, Any]) -> list[str]:
    """The saved metrics that the script does not build, such as those that a tracker adds."""
    built = dict(_metrics(found)) if saved else {}
    return [name.rstrip("./") for name in saved if name not in built]


def _metrics(found: Modules) -> Iterator[tuple[str, Any]]:
    library = sys.modules.get("torchmetrics")
    for path, module in found if library else ():
        for prefix, each in modules.by_prefix(module).items():
            if isinstance(each, library.Metric):  # type: ignore[union-attr]
                yield f"{path}/{prefix}", each


def _joinable(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(each, Tensor) and each.ndim for each in value)
        and len({(each.shape[1:], each.dtype, each.device) for each in value}) == 1
    )
