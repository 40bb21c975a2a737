"""How far a run goes through its data."""

from collections.abc import Callable
from dataclasses import dataclass

from surefoot.arguments import count
from surefoot.data.batch import Cursor

StepsIn = Callable[[int], int | None]
"""How many steps an epoch has, if that is known."""


@dataclass(frozen=True)
class Target:
    """How far the whole run goes: to whichever limit comes first."""

    steps: int | None
    epochs: int | None

    @classmethod
    def of(cls, steps: object, epochs: object) -> "Target":
        if steps is None and epochs is None:
            return cls(None, 1)
        return cls(count("steps", steps, least=0), count("epochs", epochs, least=0))

    def reached(self, step: int, cursor: Cursor) -> bool:
        return (self.steps is not None and step >= self.steps) or (
            self.epochs is not None and cursor.epoch >= self.epochs
        )

    def total_steps(self, steps_in: StepsIn, surplus: int = 0) -> int | None:
        """The steps of the whole run, unless they depend on a stream of unknown length."""
        total = surplus
        for epoch in range(self.epochs or 0):
            steps = steps_in(epoch)
            if steps is None or (self.steps is not None and total + steps >= self.steps):
                return self.steps
            total += steps
        return self.steps if self.epochs is None else total
