"""Several optimizers that share out a model's parameters, and act as one."""

from collections.abc import Sequence

from torch.optim import Optimizer


class Combined(Optimizer):
    """It holds all groups and state, so schedules and checkpoints see an ordinary optimizer."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        # Schedules ask which options there are. Each group already has its own values of them.
        shared = {
            option: value
            for option, value in members[0].defaults.items()
            if all(option in member.defaults for member in members)
        }
        super().__init__([group for member in members for group in member.param_groups], shared)
        self._members = members
        for member in members:
            self.state.update(member.state)

    @staticmethod
    def of(members: Sequence[Optimizer]) -> "Combined":
        """A class's name is what a resume compares, and what tells a branch whose state fits."""
        name = "+".join(type(member).__name__ for member in members)
        return type(name, (Combined,), {})(members)

    def members(self) -> Sequence[Optimizer]:
        """Each with its share of the groups and the state, which a restore replaces."""
        groups = iter(self.param_groups)
        for member in self._members:
            member.param_groups = [next(groups) for _ in member.param_groups]
            member.state = self.state
        return self._members

    def step(self) -> None:  # type: ignore[override]
        for member in self.members():
            member.step()


def members(optimizer: Optimizer) -> Sequence[Optimizer]:
    return optimizer.members() if isinstance(optimizer, Combined) else [optimizer]
