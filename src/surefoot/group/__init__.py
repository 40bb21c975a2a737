"""The processes that train together. On one process every operation is trivial."""

from surefoot.group.group import Group
from surefoot.group.join import join, launched_size, lost_a_process

__all__ = ["Group", "join", "launched_size", "lost_a_process"]
