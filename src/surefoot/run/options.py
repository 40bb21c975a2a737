"""The keywords that `Run`, `Trainer` and the integrations share, checked once and parsed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Self

from surefoot.arguments import as_json, choice, count, required, seconds
from surefoot.checkpoint.retention import Goal
from surefoot.convert.tokenizer import pack
from surefoot.errors import SurefootError
from surefoot.redaction import redacted
from surefoot.run.observer import observer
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


def _cadence(name: str, value: object) -> Cadence:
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


def _goal(name: str, value: object) -> Goal | None:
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
    return redacted(as_json(value or {}, name))


def _patterns(name: str, value: object) -> list[str]:
    patterns = as_json([value] if isinstance(value, str) else value, name)
    if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        raise SurefootError(
            f'may_change lists keys of config, as in ["workers", "logging.*"], not {value!r}.'
        )
    return patterns


def _time_limit(name: str, value: object) -> float | None:
    return None if value is None else seconds(name, value)


def _keyword(default: object, parse: Callable[[str, Any], Any] = lambda name, value: value) -> Any:
    """`parse` takes the keyword's name and what the user gave."""
    return field(metadata={"default": default, "parse": parse})


@dataclass(frozen=True)
class Options:
    seed: int | None = _keyword(None, partial(count, least=0))
    save_every: Cadence = _keyword("10min", _cadence)
    keep: int = _keyword(3, required)
    keep_best: int = _keyword(1, required)
    keep_every: int | None = _keyword(None, count)
    best: Goal | None = _keyword(None, _goal)
    config: dict[str, Any] = _keyword(None, _json_dict)
    may_change: list[str] = _keyword((), _patterns)
    extra: dict[str, Any] = _keyword(None, _json_dict)
    fresh: bool = _keyword(False)
    frozen: str = _keyword("share", partial(choice, choices=("share", "reference")))
    background_save: bool = _keyword(True)
    max_time: float | None = _keyword(None, _time_limit)
    watchdog: float | None = _keyword(None, _time_limit)
    trackers: tuple[Spec, ...] = _keyword((), lambda _, given: parse_trackers(given))
    progress: bool = _keyword(True)
    deterministic: bool = _keyword(False)
    strict: bool = _keyword(True)
    tokenizer: bytes | None = _keyword(
        None, lambda _, given: None if given is None else pack(given)
    )
    """Packed, as the run folder keeps it for export."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From a constructor's arguments by name. It ignores those that are not options."""
        parsed = {}
        for each in fields(cls):
            value = given.get(each.name, each.metadata["default"])
            parsed[each.name] = each.metadata["parse"](each.name, value)
        return cls(**parsed | observer().options())

    def as_json(self) -> dict[str, Any]:
        """What run.json shows of them. A resume may change any."""
        return {
            "save_every": str(self.save_every),
            "keep": self.keep,
            "keep_best": self.keep_best,
            "keep_every": self.keep_every,
            "best": self.best and f"{self.best.mode}:{self.best.key}",
            **({"may_change": self.may_change} if self.may_change else {}),
        }
