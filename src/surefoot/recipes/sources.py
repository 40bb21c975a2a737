"""Reading settings from the command line and from files, before their types are known."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from surefoot.errors import SurefootError
from surefoot.toolkit import redacted

MAX_CONFIG_BYTES = 1 << 20

_STRAYS = {
    "^```": "a Markdown fence: remove it",
    "\u00a0": "a non-breaking space: use a plain one",
    "[\u201c\u201d]": "curly quotes: use straight ones",
    r"^ *\t+[\w.-]+:": "a tab before a key: YAML needs spaces",
}


class Bare(str):
    """A value written without quotes. The type of its setting decides what it means."""


@dataclass(frozen=True)
class Layer:
    """Settings from one place. `origin` completes a sentence, such as " in run.toml"."""

    values: dict[str, Any]
    origin: str = ""
    whole: bool = False
    """Whether each value replaces its default entirely, instead of adding keys to it."""


class _Loader(yaml.SafeLoader):
    """YAML that guesses no types. YAML 1.1 reads 1e-3 as text, `no` as false and 010 as 8."""

    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        "<": yaml.SafeLoader.yaml_implicit_resolvers["<"]
    }

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(node.value) if node.style else Bare(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        _without_repeats((key.value, None) for key in keys)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_text)


def read_assignments(words: Iterable[str]) -> Layer:
    """`key=value` words. Of two with one key, the later wins."""
    pairs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key.strip():
            raise SurefootError(
                f"Cannot read {redacted(word)!r}. Settings are written key=value, with no spaces "
                "around the sign, and a path follows --data, --config or --out."
            )
        pairs[key.strip()] = Bare(value)
    return Layer(_nested(pairs))


def read_config(path: Path) -> Layer:
    """A TOML, YAML or JSON file of settings."""
    from surefoot.recipes.files import read_text

    parsers: dict[str, Callable[[str], Any]]
    parsers = {".toml": tomllib.loads, ".yaml": parse_yaml, ".yml": parse_yaml, ".json": _json}
    parser = next((parsers[s.lower()] for s in path.suffixes[::-1] if s.lower() in parsers), None)
    if parser is None or path.is_dir():
        raise SurefootError(f"--config {path} must be a file that ends in {', '.join(parsers)}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise SurefootError(f"--config {path} is too large to be settings. Did you mean --data?")
    text = read_text(path)
    if not text.strip():
        raise SurefootError(f"--config {path} is empty. Add settings to it, or leave it out.")
    try:
        values = parser(text)
    except (ValueError, RecursionError) as error:
        raise SurefootError(f"Cannot read the settings in {path}: {error}.{_hint(text)}") from None
    if not values:
        return Layer({})
    if not isinstance(values, dict):
        raise SurefootError(f"{path} must hold settings by name, such as `steps: 100`.")
    return Layer(_nested(values), f" in {path}")


def parse_yaml(text: str) -> Any:
    """Lists, dicts and text. Raises ValueError with the line."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _hint(text: str) -> str:
    """Names what an editor does not show, or what came along when the text was pasted."""
    for pattern, what in _STRAYS.items():
        if match := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, match.start()) + 1
            return f" Line {line} has {what}."
    return ""


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = value
    return values


def _nested(flat: dict[Any, Any]) -> dict[str, Any]:
    """Dotted keys as dicts. A value with keys under it, as in `a=x a.b=1`, becomes their name."""
    values: dict[str, Any] = {}
    for key in sorted(flat, key=lambda key: str(key).count(".")):
        *parents, last = str(key).split(".")
        level = values
        for parent in parents:
            inner = level.get(parent, {})
            level[parent] = dict(inner) if isinstance(inner, dict) else {"name": inner}
            level = level[parent]
        level[last] = flat[key]
    return values
