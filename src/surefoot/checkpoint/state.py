"""The user's live objects: what to save from each, and how to put it back in place."""

import logging
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot.checkpoint import modules, optimizers
from surefoot.checkpoint.tensors import Stored, is_distributed
from surefoot.checkpoint.tree import map_leaves, materialise
from surefoot.errors import SurefootError

T = TypeVar("T")
log = logging.getLogger("surefoot")

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (dict, list, set, deque, Tensor, np.ndarray)


class Entry(ABC):
    """State that captures and restores itself, for engines that keep it in their own layout."""

    per_process = False
    wraps: Any = None
    """The model or optimizer that it stands for, if any, which `State.find` then finds."""

    @abstractmethod
    def capture(self) -> Any:
        """Nested values, which may hold `Shard`s."""

    @abstractmethod
    def restore(self, saved: Any) -> None:
        """Take back what `capture` gave, with each tensor as an unread `Stored`."""

    def differences(self, saved: Any) -> list[str]:
        """Why `saved` cannot be restored, if it cannot."""
        return []


class State:
    """Named entries. Names that start with an underscore are surefoot's own."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = {name: value for name, value in entries.items() if value is not None}
        for name, value in self.entries.items():
            if not (_is_stateful(value) or isinstance(value, (Entry, *_GENERATORS, *_CONTAINERS))):
                raise SurefootError(
                    f"state[{name!r}] is a {type(value).__qualname__}, which cannot be restored in "
                    "place. Put plain values in a dict, as in state={'counters': {'best': 0.0}}, "
                    "or give the object state_dict() and load_state_dict() methods."
                )
        self._built_keys = [
            (path, each, list(each)) for path, each in self.find(dict) if not path.startswith("_")
        ]

    def find(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        """Every object of a kind, also inside dicts and lists, with its path."""
        for name, value in self.entries.items():
            yield from _find(value, name, kind)

    def parameter_names(self) -> dict[Tensor, str]:
        """The model's parameters by their bare keys, and all others by entry and key."""
        names: dict[Tensor, str] = {}
        for path, module in sorted(self.find(nn.Module), key=lambda item: item[0] != "model"):
            prefix = "" if path == "model" else f"{path}/"
            for key, parameter in module.named_parameters():
                names.setdefault(parameter, prefix + modules.bare_key(module, key))
        for path, tensor in self.find(Tensor):
            names.setdefault(tensor, f"{path}/")
        return names

    def per_process(self, name: str) -> bool:
        """Whether processes may differ in an entry. They agree on models and optimizers."""
        value = self.entries[name]
        if isinstance(value, Entry):
            return value.per_process
        return not any(_find(value, name, nn.Module)) and not any(_find(value, name, Optimizer))

    def capture(self) -> dict[str, Any]:
        """Each entry as nested values. Tensors are the live ones, not copies."""
        names = self.parameter_names()

        def capture_leaf(value: Any) -> Any:
            if isinstance(value, Entry):
                return value.capture()
            if isinstance(value, nn.Module):
                return modules.capture(value)
            if optimizers.has_torch_layout(value):
                return optimizers.capture(value, names)
            if isinstance(value, _GENERATORS):
                return _generator_state(value)
            return value.state_dict() if _is_stateful(value) else value

        return {name: map_leaves(value, capture_leaf) for name, value in self.entries.items()}

    def buffer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of all modules' saved buffers, by their tensors' names."""
        return {
            f"{path}/{key}": shape
            for path, module in self.find(nn.Module)
            for key, shape in modules.buffer_shapes(module).items()
        }

    def differences(self, name: str, saved: Any, reshaped: Collection[str] = ()) -> list[str]:
        """Why an entry cannot take its saved value, if it cannot. `reshaped` buffers always can."""
        return list(_differences(self.entries[name], saved, name, self.parameter_names(), reshaped))

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Put the given entries back, in place."""
        done = _Restored(self.parameter_names())
        # Only keys that the dicts were built with are missed: a rollback is meant to undo the rest.
        held = [(path, d, [key for key in keys if key in d]) for path, d, keys in self._built_keys]
        # Modules first: what is done with the rest depends on them.
        for name in sorted(
            self.entries, key=lambda n: not any(_find(self.entries[n], n, nn.Module))
        ):
            live = self.entries[name]
            if name in saved and _restore(live, saved[name], done) is not live:
                raise SurefootError(
                    f"state[{name!r}] has another type or shape than the one that was saved. "
                    "Put it in a dict, so that it can be replaced when the run resumes."
                )
        self._built_keys = []
        for path, each, keys in held:
            if lost := [key for key in keys if key not in each]:
                _warn_of_lost(path, lost)


def _warn_of_lost(path: str, keys: list[Any]) -> None:
    """Keeping them would change the bits if the loop deleted them, or added them after the save."""
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    log.warning(
        "The checkpoint has no %s in %s, so resuming removed that from the dict. This is right if "
        "the loop adds or deletes such keys. To bring a new key into a run, set it once the run "
        "has resumed, as with setdefault() inside the `with` block or in a callback.",
        *(", ".join(map(repr, keys[:5])) + more, path),
    )


@dataclass
class _Restored:
    """What one restore has done so far."""

    names: optimizers.Names
    addresses: set[int] = field(default_factory=set)  # of the tensors that it has filled
    recast: set[Tensor] = field(default_factory=set)  # parameters saved with another type

    def add_module(self, module: nn.Module, saved: Mapping[str, Any]) -> None:
        self.addresses.update(map(_address, (*module.parameters(), *module.buffers())))
        for key, parameter in module.named_parameters():
            old = saved.get(modules.bare_key(module, key))
            if isinstance(old, Stored) and old.dtype != parameter.dtype:
                self.recast.add(parameter)


def _address(tensor: Tensor) -> int:
    """Where a dense, whole tensor starts in memory, or else 0."""
    dense = tensor.layout == torch.strided and not is_distributed(tensor)
    return tensor.data_ptr() if dense else 0


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def _find(value: Any, path: str, kind: type[T]) -> Iterator[tuple[str, T]]:
    if isinstance(value, kind):
        yield path, value
    if isinstance(value, Entry) and isinstance(value.wraps, kind):
        yield path, value.wraps
    for key, child in _children(value):
        yield from _find(child, f"{path}/{key}", kind)


def _differences(
    live: Any, saved: Any, path: str, names: optimizers.Names, reshaped: Collection[str]
) -> Iterator[str]:
    found = []
    if isinstance(live, Entry):
        found = live.differences(saved)
    elif isinstance(live, nn.Module | Optimizer) and not isinstance(saved, dict):
        found = ["it was saved as another kind of object"]
    elif isinstance(live, nn.Module):
        found = modules.differences(
            modules.capture(live), saved, modules.keys_under(path, reshaped)
        )
    elif optimizers.has_torch_layout(live):
        found = optimizers.differences(live, saved, names)
    yield from (f"{path}: {difference}" for difference in found)
    old = dict(_children(saved))
    for key, child in _children(live):
        if key in old:
            yield from _differences(child, old[key], f"{path}/{key}", names, reshaped)


def _restore(live: Any, saved: Any, done: _Restored) -> Any:
    """Restore `live` in place and return it, or else return the value to put in its place."""
    if isinstance(live, Entry):
        live.restore(saved)
    elif isinstance(live, nn.Module):
        modules.restore(live, saved)
        done.add_module(live, saved)
    elif optimizers.has_torch_layout(live):
        optimizers.restore(live, saved, done.names, done.recast)
    elif isinstance(live, _GENERATORS):
        _set_generator_state(live, materialise(saved))
    elif _is_stateful(live):
        live.load_state_dict(_sharded_like(live.state_dict(), saved))
    elif isinstance(live, Tensor) and isinstance(saved, Stored):
        return _restore_tensor(live, saved, done)
    elif isinstance(live, np.ndarray) and live.shape == getattr(saved, "shape", None):
        live[...] = saved
    elif isinstance(live, dict) and isinstance(saved, dict):
        values = {key: _restore(live.get(key), item, done) for key, item in saved.items()}
        live.clear()
        for key, value in values.items():  # not update(), which a Counter reads as "add"
            live[key] = value
    elif isinstance(live, list | tuple | deque) and type(saved) is type(live):
        old = dict(enumerate(live))
        items = [_restore(old.get(index), item, done) for index, item in enumerate(saved)]
        if isinstance(live, tuple):
            return tuple(items)
        live.clear()
        live.extend(items)
    elif isinstance(live, set) and isinstance(saved, set):
        live.clear()
        live.update(saved)
    else:
        return materialise(saved)
    return live


def _restore_tensor(live: Tensor, saved: Stored, done: _Restored) -> Tensor:
    if saved.fill is not None and _address(live) and _address(live) in done.addresses:
        # It starts out as a view of another tensor, as in `average = model.state_dict()`. If the
        # loop has since put a tensor of its own here, writing in place would spoil the other.
        if isinstance(live, nn.Parameter):  # the module's own, in whatever type it has now
            return live
        own = saved.read().to(live.device)
        return live if saved.fits(live) and torch.equal(own, live) else own
    if not saved.fits(live):
        live.data = live.new_empty(saved.shape, dtype=saved.dtype)
    saved.read_into(live)
    done.addresses.add(_address(live))
    return live


def _sharded_like(template: Any, saved: Any) -> Any:
    """Read `saved`, sharding each tensor whose counterpart in `template` is sharded."""
    if is_distributed(template) and isinstance(saved, Stored):
        tensor = torch.empty_like(template)
        saved.read_into(tensor)
        return tensor
    counterparts = dict(_children(template))
    if type(saved) is list:
        return [_sharded_like(counterparts.get(index), item) for index, item in enumerate(saved)]
    if isinstance(saved, dict):
        for key, item in saved.items():
            saved[key] = _sharded_like(counterparts.get(key), item)
        return saved
    return materialise(saved)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
