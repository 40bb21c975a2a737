"""`transformers.Trainer`, with the same bits after any kill."""

import warnings
from typing import Any

from surefoot.errors import need
from surefoot.integrations.hooks import subclass
from surefoot.integrations.keywords import TakesKeywords
from surefoot.integrations.transformers.train import Training

__all__ = ["Trainer", "resumable"]

need("accelerate", "transformers")
_Base = need("transformers", "transformers").Trainer


class _Resumable(TakesKeywords):
    """Takes its parent's arguments. `train()` resumes the run in `folder`, if there is one."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        train = super().train  # type: ignore[misc]
        if self.hp_search_backend is not None:  # type: ignore[attr-defined]
            warnings.warn("surefoot does not save or resume the trials of a search.", stacklevel=2)
            return train(resume_from_checkpoint, *args, **kwargs)
        training = Training(self, self._use_keywords())
        return training.run(lambda own: train(own, *args, **kwargs), resume_from_checkpoint)


def resumable(cls: type[Any]) -> type[Any]:
    """A subclass of `cls`, such as `trl.SFTTrainer`, that saves and resumes as `Trainer` does."""
    return subclass(_Resumable, cls, _Base)


Trainer = resumable(_Base)
