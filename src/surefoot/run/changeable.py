"""The keys of `config` that a resume may change."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from surefoot.arguments import as_json
from surefoot.errors import SurefootError


def parse_patterns(value: object) -> list[str]:
    patterns = as_json([value] if isinstance(value, str) else value, "may_change")
    if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        raise SurefootError(
            f'may_change lists keys of config, as in ["workers", "logging.*"], not {value!r}.'
        )
    return patterns


def binding(settings: Mapping[str, Any] | None, patterns: Sequence[str]) -> dict[str, Any]:
    """The settings that a resume compares."""
    settings = dict(settings or {})
    if patterns and "config" in settings:
        settings["config"] = _without(settings["config"], patterns, "")
    return settings


def _without(value: Any, patterns: Sequence[str], prefix: str) -> Any:
    if not isinstance(value, Mapping):
        return value
    kept = {
        key: _without(item, patterns, f"{prefix}{key}.")
        for key, item in value.items()
        if not any(fnmatchcase(prefix + key, pattern) for pattern in patterns)
    }
    return {key: item for key, item in kept.items() if item != {}}  # a section may be new
