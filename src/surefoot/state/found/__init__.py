"""Found state: whatever training changes in the user's own objects, with no list of what that is.

`graph.py` says what is looked at, `entry.py` finds and restores the changes, and `values.py` stores
the new values that they lead to.
"""

from surefoot.state.found.entry import ENTRY, Found

__all__ = ["ENTRY", "Found"]
