"""What the user asked for, checked before the first step."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from surefoot.errors import SurefootError, installed, nearest, need

# Besides these, every tracker takes "wait". A tracker's name is also that of its extra.
_OPTIONS = {
    "csv": ("path",),
    "tensorboard": ("path",),
    "mlflow": ("uri", "experiment", "run_name"),
    "wandb": ("path", "project", "entity", "group", "run_name", "mode"),
}
_WANDB_MODES = ("online", "offline")
_WAIT_SECONDS = 60.0


@dataclass(frozen=True)
class Spec:
    """One tracker. `wait_seconds` is how long the end of a run waits for it to get on."""

    name: str
    options: dict[str, str]
    wait_seconds: float


def parse_trackers(specs: Any) -> tuple[Spec, ...]:
    """Check a tracker or a list of them, each a name or {"name": ..., its options}."""
    if not isinstance(specs, list | tuple):
        specs = () if specs is None else (specs,)
    parsed = tuple(spec if isinstance(spec, Spec) else _parse(spec) for spec in specs)
    names = [spec.name for spec in parsed]
    for name in names:
        if names.count(name) > 1:
            raise SurefootError(f"trackers names {name!r} twice. Name each tracker once.")
    return parsed


def _parse(spec: object) -> Spec:
    given = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = given.pop("name", None)
    if not isinstance(name, str):
        raise SurefootError(
            f'A tracker is a name or a dict such as {{"name": "csv"}}, not {spec!r}. '
            f"Choose from: {', '.join(_OPTIONS)}."
        )
    if name not in _OPTIONS:
        raise SurefootError(f"There is no tracker {name!r}. {nearest(name, _OPTIONS)}")
    wait = given.pop("wait", _WAIT_SECONDS)
    if isinstance(wait, bool) or not isinstance(wait, int | float) or not 0 <= wait < math.inf:
        raise SurefootError(f"The {name} tracker's wait is a number of seconds, not {wait!r}.")
    options = {key: _option(name, key, value) for key, value in given.items()}
    # Only look for the package: importing it here would cost the training process seconds.
    if name != "csv" and not installed(name):
        need(name, name)
    return Spec(name, options, float(wait))


def _option(name: str, key: str, value: object) -> str:
    if key not in _OPTIONS[name]:
        hint = nearest(key, (*_OPTIONS[name], "wait"))
        raise SurefootError(f"The {name} tracker has no option {key!r}. {hint}")
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise SurefootError(f"The {name} tracker's {key} must be text, not {value!r}.")
    if key == "mode" and text not in _WANDB_MODES:
        raise SurefootError(f"wandb has no mode {text!r}. {nearest(text, _WANDB_MODES)}")
    if key == "path" and "://" in text:
        raise SurefootError(f"The {name} tracker's path must be local, not the URL {text}.")
    return text
