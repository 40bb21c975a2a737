"""Who holds the tensors. Every loop asks its engine for the topology, the entries and the norm."""

from surefoot.engines.plain import Engine
from surefoot.group import Group, Topology
from surefoot.state.state import State
from surefoot.state.tensors import is_distributed

__all__ = ["Engine", "engine_of"]


def engine_of(state: State, world: Group) -> Engine:
    """The engine of a model that the user, or a framework, has spread over the processes."""
    if any(map(is_distributed, state.parameter_names())):
        from surefoot.engines.fsdp import FSDP2  # importing DTensor takes a second

        return FSDP2(Topology.sharded(world))
    return Engine(Topology.replicated(world))
