"""Volunteers train one model through hivemind, and come and go.

`averagers`, `node`, `peer` and `tracker` import hivemind: call `helpers.load_hivemind` first.
"""

from surefoot.strategies.swarm.strategy import Swarm

__all__ = ["Swarm"]
