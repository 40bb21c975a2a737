"""The objects of a run's state, each beside what its first checkpoint holds for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from surefoot.checkpoint.kinds import Entry, walk

ABSENT: Any = object()


@dataclass(eq=False)
class Item:
    """One object: live, as it captures itself now, as it was saved, and as it is to be restored."""

    path: str
    live: Any
    now: Any
    saved: Any
    value: Any = ABSENT
    children: dict[Any, "Item"] = field(default_factory=dict)

    @classmethod
    def of(cls, path: str, live: Any, now: Any, saved: Any) -> "Item":
        """Containers are opened if they hold modules, optimizers or schedulers."""
        if isinstance(live, Entry) and live.wraps is not None:
            live = live.wraps  # an engine's entry captures and restores what a plain object would
        item = cls(path, live, {**now, "state": {}} if isinstance(live, Optimizer) else now, saved)
        if isinstance(live, dict | list | tuple) and any(
            isinstance(each, nn.Module | Optimizer | LRScheduler) for _, each in walk({path: live})
        ):
            old = dict(enumerate(saved)) if isinstance(saved, list | tuple) else saved
            for key, child in live.items() if isinstance(live, dict) else enumerate(live):
                part = old.get(key, ABSENT) if isinstance(old, dict) else ABSENT
                item.children[key] = cls.of(f"{path}/{key}", child, now[key], part)
        return item

    @property
    def is_named_schedule(self) -> bool:
        """The Trainer's own kind, whose rate follows from a count."""
        counts = isinstance(self.now, dict) and self.now.keys() == {"count", "total"}
        return counts and hasattr(self.live, "optimizer")

    @property
    def is_plateau(self) -> bool:
        return isinstance(self.live, ReduceLROnPlateau)

    def drives(self, optimizer: "Item") -> bool:
        schedules = isinstance(self.live, LRScheduler) or self.is_named_schedule
        return schedules and self.live.optimizer is optimizer.live

    def leaves(self) -> Iterator["Item"]:
        for child in self.children.values():
            yield from child.leaves()
        if not self.children:
            yield self

    def result(self) -> Any:
        if not self.children:
            return self.value
        values = {key: child.result() for key, child in self.children.items()}
        return values if isinstance(self.live, dict) else type(self.live)(values.values())
