"""Starting from other weights: load what fits, and say what did not."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from surefoot.checkpoint import modules
from surefoot.checkpoint.importing import keys
from surefoot.checkpoint.importing.files import stored
from surefoot.checkpoint.importing.reading import read_checkpoint
from surefoot.checkpoint.tensors import Stored
from surefoot.checkpoint.weights import open_weights
from surefoot.errors import SurefootError
from surefoot.folder import layout
from surefoot.group import Group

# What training modules, Lightning's above all, call the model that they hold.
_HOLDERS = ("", "model.", "net.", "network.", "base_model.model.", "model.model.")


@dataclass(frozen=True)
class Match:
    """`unused` has the source's keys, and the others have the model's."""

    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    mismatched: tuple[str, ...]
    """In both, with different shapes. Like the missing ones, these keep their values."""

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} tensors"]
        for kind in ("missing", "unused", "mismatched"):
            if found := getattr(self, kind):
                more = ", ..." if len(found) > 8 else ""
                lines.append(f"{len(found)} {kind}: {', '.join(found[:8])}{more}")
        return "\n".join(lines)


def load_matching(
    model: nn.Module,
    source: str | os.PathLike[str] | Mapping[str, Tensor],
    *,
    which: str | int = "last",
) -> Match:
    """Load the weights of `source` whose names and shapes fit. Refuses if none does.

    `source` is a state dict, any checkpoint that can be imported, or a run folder, where `which`
    is "last", "best" or a step.
    """
    with matching(model, source, which) as found:
        found.load()
    return found.match


@dataclass(frozen=True)
class Matching:
    model: nn.Module
    match: Match
    values: dict[str, Stored]
    """What is to be loaded, under the model's keys."""

    def load(self) -> None:
        live = modules.capture(self.model)
        kept = {k: Stored(tuple(v.shape), v.dtype, None) for k, v in _tensors(live).items()}
        modules.restore(self.model, live | kept | self.values)


@contextmanager
def matching(
    model: nn.Module, source: Any, which: str | int = "last", group: Group | None = None
) -> Iterator[Matching]:
    """What fits. The model may be sharded before it is loaded."""
    with _weights(source, which, group or Group()) as saved:
        match, pairs = _match(model, saved, source)
        yield Matching(model, match, {key: saved[pairs[key]] for key in match.loaded})


def _tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _match(model: nn.Module, saved: dict[str, Stored], source: Any) -> tuple[Match, dict[str, str]]:
    """Also gives the source's key for each of the model's."""
    tensors = _tensors(modules.capture(model))

    def fitting(pairs: dict[str, str]) -> list[str]:
        return [
            key for key in tensors if key in pairs and saved[pairs[key]].shape == tensors[key].shape
        ]

    choices = (keys.pair(tensors, saved, old, new) for old, new in _prefixes(model))
    pairs = max(choices, key=lambda pairs: (len(fitting(pairs)), len(pairs)))
    used = set(pairs.values())
    pairs = keys.with_ties(pairs, {key: id(value) for key, value in tensors.items()})
    loaded = fitting(pairs)
    if not loaded:
        name = "the state dict" if isinstance(source, Mapping) else os.fspath(source)
        raise SurefootError(
            f"No weight of {name} fits the model. It has {_sample(saved)}, and the model has "
            f"{_sample(tensors)}. Choose the model that it was trained with."
        )
    taken = set(loaded)
    return Match(
        tuple(loaded),
        tuple(key for key in tensors if key not in pairs),
        tuple(key for key in saved if key not in used),
        tuple(key for key in tensors if key in pairs and key not in taken),
    ), pairs


@contextmanager
def _weights(source: Any, which: str | int, group: Group) -> Iterator[dict[str, Stored]]:
    """No values are read until they are loaded, and then only those that this process keeps."""
    if isinstance(source, Mapping):
        weights = source
    elif "://" in os.fspath(source) or is_run(Path(source).expanduser()):
        with open_weights(os.path.expanduser(source), which, "model", group) as saved:
            yield saved
        return
    elif which != "last":
        raise SurefootError(f"which={which!r} picks from a run folder, and {source} is not one.")
    else:
        weights = read_checkpoint(source, training=False).weights
    yield {key: stored(value) for key, value in _tensors(weights).items()}


def is_run(path: Path) -> bool:
    return any((path / name).is_file() for name in (layout.INFO, layout.STAGES))


def _prefixes(model: nn.Module) -> list[tuple[str, str]]:
    """Leading levels that may differ: the source's, and the model's in their place."""
    found = [(holder, "") for holder in _HOLDERS] + [("", holder) for holder in _HOLDERS[1:]]
    # A Hugging Face backbone has one more level in a model with a head than on its own.
    for path, module in model.named_modules():
        if base := getattr(type(module), "base_model_prefix", None):
            own = modules.bare_key(model, f"{path}.").lstrip(".")
            found += [("", own), (f"{base}.", own)]
    return list(dict.fromkeys(found))


def _sample(weights: Mapping[str, Tensor | Stored]) -> str:
    shown = [f"{key} {list(value.shape)}" for key, value in list(weights.items())[:2]]
    return ", ".join(shown) + (", ..." if len(weights) > 2 else "") if shown else "no tensor"
