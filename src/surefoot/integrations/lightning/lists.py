"""The lists in which a module gathers its steps' outputs, for `on_train_epoch_end` to use.

Lightning's manual has users write this, and saves none of it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.integrations.lightning.checkpoint import Storable


class GatheredLists:
    """The module's public lists that were empty when an epoch began.

    Other lists are the script's own to build. They may hold live objects, such as parameters.
    """

    def __init__(self, module: nn.Module, *, warns: bool) -> None:
        self._module, self._storable = module, Storable(warns=warns)
        self._names: set[str] = set()

    def begin_epoch(self) -> None:
        self._names |= {name for name, items in self._lists().items() if not items}

    def read(self) -> dict[str, Any]:
        lists = self._lists().items()
        packed = {name: _packed(items) for name, items in lists if name in self._names}
        return self._storable.of(packed)

    def write(self, saved: dict[str, Any]) -> None:
        self._names |= saved.keys()
        for name, items in saved.items():
            # In place, as a callback may hold the same list.
            vars(self._module).setdefault(name, [])[:] = items

    def _lists(self) -> dict[str, list[Any]]:
        return {
            name: value
            for name, value in sorted(vars(self._module).items())
            if type(value) is list
            and not name.startswith("_")
            and not any(isinstance(item, nn.Parameter) for item in value[:1])
        }


def _packed(items: list[Any]) -> list[Any] | Tensor:
    """One tensor where that is possible, and not one for each step of the epoch."""
    if not all(type(item) is Tensor and not item.is_sparse for item in items):
        return items
    alike = len({(item.shape, item.dtype, item.device) for item in items}) == 1
    return torch.stack(items).detach() if alike else items
