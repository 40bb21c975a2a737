"""`transformers.Trainer`, with the same bits after any kill."""

import warnings
from typing import Any

from surefoot.errors import need
from surefoot.integrations.experiments import weights
from surefoot.integrations.hooks import subclass
from surefoot.integrations.keywords import TakesKeywords
from surefoot.integrations.transformers.hub import unpublished
from surefoot.integrations.transformers.swarm import SwarmTraining
from surefoot.integrations.transformers.train import Training

__all__ = ["Trainer", "resumable"]

need("accelerate", "transformers")
_Base = need("transformers", "transformers").Trainer


class _Resumable(TakesKeywords):
    """Takes its parent's arguments. `train()` resumes the run in `folder`, if there is one."""

    def __init__(
        self, *args: Any, deterministic: bool = False, strategy: Any = None, **kwargs: Any
    ) -> None:
        seeded = weights.draws_are_seeded()  # the parent is about to set a seed
        super().__init__(*args, **kwargs)
        self._surefoot = self._surefoot.with_options(deterministic=deterministic)
        self._seeded, self._swarm = seeded, strategy

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with unpublished():
            return super().push_to_hub(*args, **kwargs)  # type: ignore[misc]

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with unpublished():
            return super()._push_from_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        train = super().train  # type: ignore[misc]
        if self.hp_search_backend is not None:  # type: ignore[attr-defined]
            warnings.warn("surefoot does not save or resume the trials of a search.", stacklevel=2)
            return train(resume_from_checkpoint, *args, **kwargs)
        if self._swarm is not None:
            peer = SwarmTraining(self, self._use_keywords(), self._swarm)
            return peer.run(lambda: train(None, *args, **kwargs), resume_from_checkpoint)
        training = Training(self, self._use_keywords(), seeded=self._seeded)
        return training.run(lambda: train(None, *args, **kwargs), resume_from_checkpoint)


def resumable(cls: type[Any]) -> type[Any]:
    """A subclass of `cls`, such as `trl.SFTTrainer`, that saves and resumes as `Trainer` does."""
    return subclass(_Resumable, cls, _Base)


Trainer = resumable(_Base)
