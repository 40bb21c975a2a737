"""One MLflow run for the whole life of a run folder, found again by a tag."""

import json
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.environment_variables import MLFLOW_EXPERIMENT_ID, MLFLOW_EXPERIMENT_NAME

from surefoot.trackers.sink import NOTICE, Ending, Line, Order

_TAG = "surefoot_id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000


class Writer:
    """MLflow cannot take a point back, so each key goes on after the last step that it has."""

    def __init__(self, order: Order) -> None:
        self._client = MlflowClient(order.options.get("uri"))
        experiment = self._experiment(order.options.get("experiment"))
        found = self._client.search_runs([experiment], f"tags.{_TAG} = '{order.run_id}'")
        name = order.options.get("run_name", order.run_name)
        run = (
            found[0]
            if found
            else self._client.create_run(experiment, None, {_TAG: order.run_id}, name)
        )
        self._id = run.info.run_id
        self._reached = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        # A parameter may not change, so those of the first start stand.
        params = {_name(key): text[:_LONGEST_VALUE] for key, text in _flatten(order.settings)}
        new = [Param(key, text) for key, text in params.items() if key not in run.data.params]
        self._client.log_batch(self._id, params=new, synchronous=True)
        self._client.update_run(self._id, status="RUNNING")
        print(f"{NOTICE}run {self._id} of experiment {experiment}", flush=True)

    def resume(self, history: Iterable[list[Line]]) -> None:
        for lines in history:
            self.write(lines)

    def write(self, lines: list[Line]) -> None:
        now = int(time.time() * 1000)
        metrics = []
        for step, values in lines:
            for key, value in values.items():
                # A NaN is left out, so that a rollback's sound value can take its place.
                if value is not None and step > self._reached.get(name := _name(key), -1):
                    metrics.append(Metric(name, float(value), now, step))
                    self._reached[name] = step
        # In order and one request at a time: a kill then leaves an end, never a hole.
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUS[ending])

    def _experiment(self, name: str | None) -> str:
        name = name or MLFLOW_EXPERIMENT_NAME.get()
        if not name:
            return MLFLOW_EXPERIMENT_ID.get() or "0"
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


@cache
def _name(key: str) -> str:
    """A name that MLflow accepts. A changed one ends in a hash, so that no two become one."""
    parts = re.sub(r"[^/\w.\- :]", "_", key).split("/")
    name = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if name == key and len(name) <= _LONGEST_NAME:
        return key
    return f"{name[: _LONGEST_NAME - 9]}_{zlib.crc32(key.encode(errors='replace')):08x}"


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)
