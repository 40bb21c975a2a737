"""Classes chosen by name. A name is looked up in a table, and never evaluated."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from surefoot.errors import SurefootError, nearest


def split_name(what: str, spec: Any, other_form: str) -> tuple[str, dict[str, Any]]:
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = options.pop("name", None)
    if not isinstance(name, str):
        found = "a dict without one" if isinstance(spec, Mapping) else f"a {type(spec).__name__}"
        raise SurefootError(
            f'{what} must be a name, a dict with a "name", or {other_form}; not {found}.'
        )
    return name, options


def classes_of(module: ModuleType, base: type) -> dict[str, Any]:
    """A module's public subclasses of `base`, by their names in lower case."""
    return {
        name.lower(): value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
        if not name.startswith("_")
    }


def check_arguments(kind: type, options: Mapping[str, Any]) -> None:
    known = list(inspect.signature(kind).parameters)[1:]
    for key in options.keys() - known:
        raise SurefootError(f"{kind.__name__} has no option {key!r}. {nearest(key, known)}")
