"""Classes chosen by name. A name is looked up in a table, and never evaluated."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from surefoot.errors import SurefootError, nearest


def is_list(value: Any) -> bool:
    """Any sequence but text: Hydra's lists are no `list`."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def function_in(spec: Any) -> Callable[..., Any] | None:
    """The user's function, given bare or as a dict's "name"."""
    if isinstance(spec, Mapping) and spec.keys() == {"name"}:
        spec = spec["name"]
    return spec if callable(spec) else None


def split_name(what: str, spec: Any, other_form: str) -> tuple[str, dict[str, Any]]:
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name = options.pop("name", None)
    if callable(name) and options:
        raise SurefootError(
            f'A function or class as the {what}\'s "name" takes no options, such as '
            f"{next(iter(options))!r}. Bind them with functools.partial, or give a name as text."
        )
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
