"""The keywords that `Run` and `Trainer` share, checked once and parsed into typed values."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surefoot.arguments import as_json, choice, count, required, seconds
from surefoot.checkpoint.disk import Saving
from surefoot.checkpoint.retention import Goal
from surefoot.convert.tokenizer import pack
from surefoot.errors import SurefootError
from surefoot.run.changeable import parse_patterns
from surefoot.trackers import Spec, parse_trackers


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
class Options:
    seed: int | None
    cadence: Cadence
    saving: Saving
    keep_best: int
    goal: Goal | None
    config: dict[str, Any]
    extra: dict[str, Any]
    fresh: bool
    max_seconds: float | None
    watchdog_seconds: float | None
    trackers: tuple[Spec, ...]
    progress: bool
    deterministic: bool
    strict: bool = False
    tokenizer: bytes | None = None
    """Packed, as the run folder keeps it for export."""
    stop_at: int | None = None
    may_change: Sequence[str] = ()

    def as_json(self) -> dict[str, Any]:
        """What run.json shows of them. A resume may change any."""
        return {
            "save_every": str(self.cadence),
            "keep": self.saving.keep,
            "keep_best": self.keep_best,
            "keep_every": self.saving.keep_every,
            "best": self.goal and f"{self.goal.mode}:{self.goal.key}",
            **({"may_change": self.may_change} if self.may_change else {}),
        }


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
    strict: bool = False,
    tokenizer: object = None,
    may_change: object = (),
) -> Options:
    options = Options(
        seed=count("seed", seed, least=0),
        cadence=_cadence(save_every),
        saving=Saving(
            keep=required("keep", keep),
            keep_every=count("keep_every", keep_every),
            background=background_save,
            strict=strict,
            frozen_by_reference=choice("frozen", frozen, ("share", "reference")) == "reference",
        ),
        keep_best=required("keep_best", keep_best),
        goal=_goal(best),
        config=_json_dict("config", config),
        extra=_json_dict("extra", extra),
        fresh=fresh,
        max_seconds=None if max_time is None else seconds("max_time", max_time),
        watchdog_seconds=None if watchdog is None else seconds("watchdog", watchdog),
        trackers=parse_trackers(trackers),
        progress=progress,
        deterministic=deterministic,
        strict=strict,
        tokenizer=None if tokenizer is None else pack(tokenizer),
        may_change=parse_patterns(may_change),
    )
    if replay_folder() is not None:  # also for the runs that the script only passes through
        options = replace(options, fresh=False, trackers=())
    return _under_drill(options)


def replay_folder() -> Path | None:
    """The work folder of `surefoot replay` or `samples`, if one of them started this process."""
    return Path(work) if (work := os.environ.get("SUREFOOT_REPLAY")) else None


def _under_drill(options: Options) -> Options:
    """`surefoot drill` needs checkpoints close together, whatever the program asks for."""
    drill = json.loads(os.environ.get("SUREFOOT_DRILL") or "{}")
    if "save_every" in drill:
        options = replace(options, cadence=Cadence(steps=drill["save_every"]))
    saving = replace(options.saving, keep=drill.get("keep", options.saving.keep))
    return replace(options, saving=saving, stop_at=drill.get("stop_at"))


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
