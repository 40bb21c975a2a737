"""How `best=` can go wrong in silence: a mistyped name, or a score of other weights."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

import torch
from torch import Tensor

from surefoot.findings import Finding, Kind
from surefoot.run.session import Session
from surefoot.state.tensors import shard_of

_SAMPLED = 8


class ScoreWatch:
    """It finds each at most once. Only the process that writes looks."""

    def __init__(self, session: Session, parameters: Sequence[Tensor]) -> None:
        goal = session.options.best
        self._key = goal.key if goal and session.topology.writes else None
        self._parameters, self._best = parameters, session.checkpoints.best
        self._checks = session.checks
        self._sums: list[Tensor] | None = None
        self._name_is_settled = False

    @classmethod
    def sampling(cls, session: Session) -> "ScoreWatch":
        """A loop may log its score at every step, and a few parameters show any update."""
        every = [p for p in session.checkpoints.state.parameter_names() if p.requires_grad]
        return cls(session, every[:: -max(1, len(every) // _SAMPLED)])

    def logged(self, keys: Collection[str]) -> None:
        if self._key in keys:
            self.scored()

    def scored(self) -> None:
        """The score of the present weights has been taken."""
        if self._key is not None:
            self._sums = self._summed()

    def end_step(self, step: int, logged: Collection[str] = ()) -> None:
        """Call once its score was offered, and before it is saved."""
        self._check_name(logged)
        before, self._sums = self._sums, None
        if before is None or step not in self._best.steps:
            return
        if not all(map(torch.equal, before, self._summed())):
            self._found(
                f"The weights changed in step {step} after its {self._key!r} was taken, so the "
                "checkpoint that is kept as best is not what had that score. Evaluate last in the "
                "step, after the optimizer and anything else that changes the weights.",
            )
            self._key = None

    def _check_name(self, logged: Collection[str]) -> None:
        """A score may come rarely, so only a near miss is a sign."""
        if self._key is None or self._name_is_settled:
            return
        close = get_close_matches(self._key, map(str, logged), n=1, cutoff=0.8)
        self._name_is_settled = bool(close)
        if close and close[0] != self._key:
            self._found(
                f"best names {self._key!r}, which has not been logged. Did you mean {close[0]!r}?",
            )

    def _found(self, message: str) -> None:
        self._checks.decide([Finding(Kind.MISTAKE, message)])

    def _summed(self) -> list[Tensor]:
        parts = (part for each in self._parameters for _, part in shard_of(each).parts)
        return [part.detach().sum().nan_to_num() for part in parts]
