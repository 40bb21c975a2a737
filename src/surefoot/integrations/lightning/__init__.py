"""`lightning.Trainer`, with the same bits after any kill."""

from typing import Any

from surefoot.errors import need
from surefoot.integrations.hooks import Hooks, subclass
from surefoot.integrations.keywords import TakesKeywords
from surefoot.integrations.lightning.fit import Fit, is_trial, versions
from surefoot.integrations.lightning.limits import package_of

__all__ = ["Trainer", "resumable"]


class _Resumable(TakesKeywords):
    """Takes its parent's arguments. `fit()` resumes the run in `folder`, if there is one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        Hooks(*versions(package_of(type(self)))).require(super(), "_fit_impl")

    def _fit_impl(self, *args: Any, **kwargs: Any) -> Any:
        """Unlike `fit`, this runs in each of the processes that a strategy starts."""
        fit = super()._fit_impl  # type: ignore[misc]
        if is_trial(self):
            return fit(*args, **kwargs)
        return Fit(self, self._use_keywords()).run(lambda: fit(*args, **kwargs))


def resumable(cls: type[Any]) -> type[Any]:
    """A subclass of `cls` that saves and resumes as `Trainer` does.

    `cls` may come from `lightning` or from `pytorch_lightning`.
    """
    return subclass(_Resumable, cls, package_of(cls).Trainer)


Trainer = resumable(need("lightning.pytorch", "lightning").Trainer)
