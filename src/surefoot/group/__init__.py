"""The processes that train together. On one process every operation is trivial."""

from surefoot.group.group import Group, Topology
from surefoot.group.join import has_process_group, join, launched_size, lost_a_process

__all__ = ["Group", "Topology", "has_process_group", "join", "launched_size", "lost_a_process"]
