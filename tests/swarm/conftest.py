from importlib import import_module

import pytest
from support.swarms import Peers

from surefoot.strategies.swarm.helpers import load_hivemind


@pytest.fixture
def peers(tmp_path, monkeypatch):
    """Starts peers as real processes on loopback, and ends any that a test leaves."""
    load_hivemind()  # once, and not in every fork
    for module in ("recipes.lm.train", "strategies.swarm.peer"):
        import_module(f"surefoot.{module}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    started = Peers(tmp_path)
    yield started
    started.end()
