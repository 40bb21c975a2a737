"""Surefoot: kill a training run at any moment, run it again, and get the same bits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from surefoot.convert.importing.importer import import_checkpoint
    from surefoot.convert.weights import load_matching, load_weights
    from surefoot.data.mix import Mix
    from surefoot.data.tokens import Tokens
    from surefoot.errors import Stopped, SurefootError
    from surefoot.folder.branch import branch
    from surefoot.folder.status import status
    from surefoot.publish import export
    from surefoot.run.run import Run
    from surefoot.trainer.loss import BatchLoss, Info, Loss
    from surefoot.trainer.phases import Phase
    from surefoot.trainer.trainer import Callback, Result, Trainer

__all__ = [
    "BatchLoss",
    "Callback",
    "Info",
    "Loss",
    "Mix",
    "Phase",
    "Result",
    "Run",
    "Stopped",
    "SurefootError",
    "Tokens",
    "Trainer",
    "branch",
    "export",
    "import_checkpoint",
    "load_matching",
    "load_weights",
    "status",
]

# Names load on first use, so that commands that only read a run folder never import torch.
_HOMES = {
    "BatchLoss": "trainer.loss",
    "Callback": "trainer.trainer",
    "Info": "trainer.loss",
    "Loss": "trainer.loss",
    "Mix": "data.mix",
    "Phase": "trainer.phases",
    "Result": "trainer.trainer",
    "Run": "run.run",
    "Stopped": "errors",
    "SurefootError": "errors",
    "Tokens": "data.tokens",
    "Trainer": "trainer.trainer",
    "branch": "folder.branch",
    "export": "publish",
    "import_checkpoint": "convert.importing.importer",
    "load_matching": "convert.weights",
    "load_weights": "convert.weights",
    "status": "folder.status",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"surefoot.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
