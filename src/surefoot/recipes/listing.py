"""Settings as they are typed on the command line, for `--help` and for messages."""

import textwrap
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from surefoot.recipes.kinds import Kind
from surefoot.recipes.settings import CommonSettings

_WIDTH = 100
_INDENT = 34


def shown(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(shown, value)) or "none"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    return str(value) if str(value).isprintable() else repr(value)


def listing(model: type[BaseModel]) -> str:
    """Every setting with its default and meaning, the recipe's own first."""
    names = sorted(model.model_fields, key=lambda name: name in CommonSettings.model_fields)
    lines = []
    for name in names:
        for assignment, meaning in _entries(model, name, "", None):
            wrapped = [" " * _INDENT + line for line in textwrap.wrap(meaning, _WIDTH - _INDENT)]
            head = f"  {assignment}"
            if wrapped and len(head) < _INDENT - 1:
                head += wrapped.pop(0)[len(head) :]
            lines += [head, *wrapped]
    return "\n".join(lines)


def _entries(
    model: type[BaseModel], name: str, prefix: str, parent: BaseModel | None
) -> Iterator[tuple[str, str]]:
    field = model.model_fields[name]
    default = getattr(parent, name) if parent else field.get_default(call_default_factory=True)
    kind = Kind.of(field.rebuild_annotation())
    meaning = _meaning(model, name)
    required = field.is_required() and parent is None
    if len(kind.choices) > 1:
        meaning += f" One of: {', '.join(map(shown, kind.choices))}."
    if kind.section:
        if meaning:
            yield f"{prefix}{name}.*", meaning
        for inner in kind.section.model_fields:
            instance = default if isinstance(default, BaseModel) else None
            yield from _entries(kind.section, inner, f"{prefix}{name}.", instance)
    elif kind.named and isinstance(default, dict):
        yield f"{prefix}{name}={default['name']}", meaning
        for key, value in default.items():
            if key != "name":
                yield f"{prefix}{name}.{key}={shown(value)}", ""
    else:
        yield f"{prefix}{name}={'(required)' if required else shown(default)}", meaning


def _meaning(model: type[BaseModel], name: str) -> str:
    """The nearest description: a field that is overridden only for its default has none."""
    for parent in model.__mro__:
        field = getattr(parent, "model_fields", {}).get(name)
        if field is not None and field.description:
            return " ".join(field.description.split())
    return ""
