"""The keywords that `Run` and `Trainer` share, checked once and parsed into typed values."""

import json
import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any

from surefoot.data import Cursor, Feed
from surefoot.errors import SurefootError, nearest
from surefoot.run.trackers import Spec, parse_trackers

_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(sec|min|s|m|h|d)\s*"


@dataclass(frozen=True)
class Cadence:
    """When to save. One field is set."""

    steps: int | None = None
    seconds: float | None = None
    epoch: bool = False
    auto: bool = False

    def __str__(self) -> str:
        if self.seconds is not None:
            return f"{self.seconds:g}s"
        return "epoch" if self.epoch else "auto" if self.auto else str(self.steps)


@dataclass(frozen=True)
class Goal:
    """The metric that picks the best checkpoint."""

    mode: str
    key: str

    def rank(self, value: float) -> float:
        """Lower is better."""
        return value if self.mode == "min" else -value


@dataclass(frozen=True)
class Target:
    """How far the whole run goes: to whichever limit comes first."""

    steps: int | None
    epochs: int | None

    @classmethod
    def of(cls, steps: object, epochs: object) -> "Target":
        if steps is None and epochs is None:
            return cls(None, 1)
        return cls(count("steps", steps, least=0), count("epochs", epochs, least=0))

    def reached(self, step: int, cursor: Cursor) -> bool:
        return (self.steps is not None and step >= self.steps) or (
            self.epochs is not None and cursor.epoch >= self.epochs
        )

    def total_steps(self, feed: Feed, surplus: int = 0) -> int | None:
        """The steps of the whole run, unless they depend on a stream of unknown length."""
        total = surplus
        for epoch in range(self.epochs or 0):
            steps = feed.steps_in(epoch)
            if steps is None or (self.steps is not None and total + steps >= self.steps):
                return self.steps
            total += steps
        return self.steps if self.epochs is None else total


@dataclass(frozen=True)
class Options:
    seed: int | None
    cadence: Cadence
    keep: int
    keep_best: int
    keep_every: int | None
    goal: Goal | None
    config: dict[str, Any]
    extra: dict[str, Any]
    fresh: bool
    frozen_by_reference: bool
    background_save: bool
    max_seconds: float | None
    watchdog_seconds: float | None
    trackers: tuple[Spec, ...]
    progress: bool
    deterministic: bool
    stop_at: int | None = None


def parse_options(
    *,
    seed: object,
    save_every: object,
    keep: object,
    keep_best: object,
    keep_every: object,
    best: object,
    config: object,
    extra: object,
    fresh: bool,
    frozen: object,
    background_save: bool,
    max_time: object,
    watchdog: object,
    trackers: object,
    progress: bool,
    deterministic: bool,
) -> Options:
    options = Options(
        seed=count("seed", seed, least=0),
        cadence=_cadence(save_every),
        keep=required("keep", keep),
        keep_best=required("keep_best", keep_best),
        keep_every=count("keep_every", keep_every),
        goal=_goal(best),
        config=_json_dict("config", config),
        extra=_json_dict("extra", extra),
        # torchrun repeats the command after a failure, and that must resume.
        fresh=fresh and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0",
        frozen_by_reference=choice("frozen", frozen, ("share", "reference")) == "reference",
        background_save=background_save,
        max_seconds=None if max_time is None else seconds("max_time", max_time),
        watchdog_seconds=None if watchdog is None else seconds("watchdog", watchdog),
        trackers=parse_trackers(trackers),
        progress=progress,
        deterministic=deterministic,
    )
    return _under_drill(options)


def _under_drill(options: Options) -> Options:
    """`surefoot drill` needs checkpoints close together, whatever the program asks for."""
    drill = json.loads(os.environ.get("SUREFOOT_DRILL") or "{}")
    if "save_every" in drill:
        options = replace(options, cadence=Cadence(steps=drill["save_every"]))
    return replace(options, keep=drill.get("keep", options.keep), stop_at=drill.get("stop_at"))


def count(name: str, value: object, *, least: int = 1) -> int | None:
    return None if value is None else required(name, value, least=least)


def required(name: str, value: Any, *, least: int = 1) -> int:
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < least:
        raise SurefootError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise SurefootError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SurefootError(f"{name} cannot be {value!r}. {nearest(value, choices)}")
    return value


def seconds(name: str, value: object) -> float:
    """A time such as "3h50min" or "03:50:00", or a number of seconds."""
    if not isinstance(value, str):
        return positive(name, value)
    text, total = value.strip().lower(), 0.0
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        total = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif re.fullmatch(f"(?:{_AMOUNT})+", text):
        total = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
    if total <= 0:
        raise SurefootError(f'{name}={value!r} is not a time. Write "30s", "10min" or "3h50min".')
    return total


def _cadence(value: object) -> Cadence:
    if value in ("epoch", "auto"):
        return Cadence(epoch=value == "epoch", auto=value == "auto")
    try:
        if isinstance(value, str):
            return Cadence(seconds=seconds("save_every", value))
        return Cadence(steps=required("save_every", value))
    except SurefootError:
        raise SurefootError(
            'save_every is a number of steps, "epoch", "auto" or a time such as "10min", '
            f"not {value!r}."
        ) from None


def _goal(value: object) -> Goal | None:
    if value is None:
        return None
    mode, _, key = str(value).partition(":")
    if mode not in ("min", "max") or not key:
        raise SurefootError(
            f'best names a direction and a metric, as in "min:loss" or "max:accuracy", '
            f"not {value!r}."
        )
    return Goal(mode, key)


def _json_dict(name: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise SurefootError(
            f"{name} must be a dict, not a {type(value).__name__}. "
            "For parsed arguments pass vars(args), and for a dataclass asdict(it)."
        )
    return as_json(value or {}, name)


def as_json(value: Any, path: str) -> Any:
    """A setting as strict JSON, in a form that is equal whenever the settings are."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_json(item, path) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((as_json(item, path) for item in value), key=repr)
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), path)
    if isinstance(value, PurePath) or type(value).__name__ in ("dtype", "device"):
        return str(value)
    raise SurefootError(
        f"{path} is a {type(value).__qualname__}, which cannot be recorded. "
        "Use numbers, text, lists and dicts."
    )
