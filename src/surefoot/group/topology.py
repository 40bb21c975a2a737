"""How the processes of a job divide its work."""

from dataclasses import dataclass, field

from surefoot.group.group import Group


@dataclass(frozen=True)
class Topology:
    """By default, one process."""

    world: Group = field(default_factory=Group)
    """Every process. They agree on each skip, save and stop, and each saves what it alone holds."""
    batch: Group = field(default_factory=Group)
    """Those that share out each batch. The rank here picks this process's samples and seeds."""
    replicas: Group = field(default_factory=Group)
    """Those that hold the same tensors as this one, and so sum their gradients."""

    @classmethod
    def replicated(cls, group: Group) -> "Topology":
        return cls(world=group, batch=group, replicas=group)

    @classmethod
    def sharded(cls, group: Group) -> "Topology":
        return cls(world=group, batch=group)

    @property
    def writes(self) -> bool:
        """Whether this process writes the logs and manifests, and speaks to the user."""
        return self.world.rank == 0
