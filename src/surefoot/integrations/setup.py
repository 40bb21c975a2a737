"""What a framework has set up for one training, as it hands that to the bridge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from surefoot.data import Target
from surefoot.integrations.experiments import weights
from surefoot.integrations.experiments.description import Description
from surefoot.integrations.experiments.experiment import Experiment
from surefoot.integrations.experiments.origins import Named
from surefoot.redaction import redacted
from surefoot.run.settings import as_built
from surefoot.state.state import State


@dataclass
class Setup:
    model: nn.Module
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    entries: Mapping[str, Any]
    """The framework's own state."""
    loader: Any
    target: Target
    seed: int | None
    settings: Mapping[str, Any]
    """The few that run.json shows."""
    conditions: Mapping[str, Any]
    description: Description
    """Of the script's objects, with all the other settings."""
    seeded: bool
    """Whether the script builds the same random weights at each start."""
    named: Named | None
    keeps_gradients: bool = False
    tokenizer: Any = None

    def trainable(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": _one_or_all(self.optimizers),
            "scheduler": _one_or_all(self.schedulers),
        }

    def _shown(self, seed: int | None) -> dict[str, Any]:
        """What a session would refuse a change of."""
        held = self.trainable() | dict(self.entries)
        names = sorted(k for k, v in held.items() if v is not None and not k.startswith("_"))
        built = as_built(State(self.trainable()), "")
        return {"state": names, **redacted(self.settings), **built, **_given(seed=seed)}

    def older(self, seed: int | None) -> dict[str, Any]:
        """All that release 0.3 recorded of a run."""
        return {"settings": self._shown(seed), "hparams": redacted(self.conditions["hparams"])}

    def experiment(self, seed: int | None, data: dict[str, Any]) -> Experiment:
        described = self.description
        return Experiment(
            settings=self._shown(seed) | described.declared,
            options=described.options,
            details=described.details,
            code=described.code,
            data=dict(data),
            weights=weights.sketch(self.model, seeded=self.seeded),
            target=vars(self.target),
        )


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items) or None
