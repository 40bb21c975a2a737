"""Lightning is published under two names, and the classes of one are strangers to the other."""

from importlib import import_module
from typing import Any


def package_of(trainer_class: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`."""
    modules = (kind.__module__ for kind in getattr(trainer_class, "__mro__", ()))
    old_name = any(module.startswith("pytorch_lightning.") for module in modules)
    return import_module("pytorch_lightning" if old_name else "lightning.pytorch")
