"""The objects as the script builds them, to tell of a state that it could not load again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from surefoot.state import kinds, modules, optimizers
from surefoot.state.kinds import Path
from surefoot.state.tensors import Stored, is_distributed

WAY_ROUND = (
    "To resume from it, have the script make that change before the run is opened, if "
    'surefoot.status(folder)["step"] is past it. Simpler: build everything at the start, and leave '
    "it unused until its time."
)


@dataclass(frozen=True)
class _Object:
    kind: str
    weights: dict[str, Any] = field(default_factory=dict)
    buffers: frozenset[str] = frozenset()
    prefixes: frozenset[str] = frozenset()
    groups: list[list[str]] | None = None


class Outline:
    """The classes, keys and shapes of what a resume loads into, and cannot make by itself."""

    def __init__(self, entries: Mapping[str, Any], captured: Mapping[str, Any]) -> None:
        self.objects: dict[Path, _Object] = {}
        self.ids: dict[Path, int] = {}
        self.plain: set[Path] = set()
        values = dict(kinds.walk({name: captured[name] for name in kinds.users(entries)}))
        for path, value in kinds.walk(kinds.users(entries)):
            if path in values and (kinds.is_stateful(value) or is_distributed(value)):
                self.objects[path] = _describe(value, values[path])
                self.ids[path] = id(value)
            else:
                self.plain.add(path)

    def cannot_load(self, later: "Outline", names: optimizers.Names) -> Iterator[str]:
        """Why objects like these cannot take what was captured `later`."""
        for path, each in self.objects.items():
            if path in later.plain and each.kind != "DTensor":
                yield f"{kinds.text(path)} is no longer a {each.kind}"
        loadable = {later.ids[path] for path in later.objects if path in self.objects}
        for path, now in later.objects.items():
            place, built = kinds.text(path), self.objects.get(path)
            if built is None and later.ids[path] in loadable:
                continue  # a second name for one that is loaded
            if built is None or built.kind != now.kind:
                yield f"{place} is a {now.kind} that the script does not build there"
                continue
            made = {key for key in now.buffers if _prefix(key) in built.prefixes}
            found = modules.differences(now.weights, built.weights, built.buffers | made)
            if now.groups is not None and built.groups is not None:
                found += optimizers.group_differences(built.groups, now.groups, names)[:1]
            yield from (f"{place}: {problem}" for problem in found)


def _describe(value: Any, captured: Any) -> _Object:
    kind = type(value).__qualname__
    if isinstance(value, nn.Module):
        weights = {
            key: Stored(tuple(each.shape), each.dtype, None) if hasattr(each, "dtype") else None
            for key, each in captured.items()
        }
        # Wrappers do not change the keys, so one that the loop adds is no other kind.
        buffers, prefixes = modules.buffer_shapes(value), modules.by_prefix(value)
        return _Object("Module", weights, frozenset(buffers), frozenset(prefixes))
    if optimizers.has_torch_layout(value):
        return _Object(kind, groups=[group["params"] for group in captured["param_groups"]])
    return _Object(kind)


def _prefix(key: str) -> str:
    return key.removesuffix(key.rpartition(".")[2])
