"""File names with fields, such as best-{step}-{valid/loss:.3f}.pt. A field is only looked up."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from surefoot.errors import SurefootError, nearest

_FORMAT = re.compile(r"(0?[1-9][0-9]?)?(\.[0-9]{1,2})?[defg%s]?")


def fill(template: str, fields: Mapping[str, Any]) -> str:
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise SurefootError(
            f"The name {template} is not a valid template: {error}. Write a brace as {{{{ or }}}}."
        ) from None
    return "".join(
        text + ("" if name is None else _field(name, spec or "", conversion, fields))
        for text, name, spec, conversion in parts
    )


def _field(name: str, spec: str, conversion: str | None, fields: Mapping[str, Any]) -> str:
    known = {key: value for key, value in fields.items() if isinstance(value, int | float | str)}
    if name not in known:
        raise SurefootError(f"This checkpoint has no {{{name}}} to name. {nearest(name, known)}")
    try:
        if conversion or not _FORMAT.fullmatch(spec):
            raise ValueError
        text = format(known[name], spec)
    except ValueError:
        raise SurefootError(
            f"{{{name}}} is {known[name]!r}, which cannot take the format {conversion or spec!r}. "
            "Use one such as {step:06d} or {valid/loss:.3f}."
        ) from None
    return re.sub(r"[/\\\x00]|^\.+$", "_", text)  # a value never picks the folder
