from surefoot.strategies.swarm.invitation import invitation
from surefoot.strategies.swarm.options import SwarmOptions


def test_peers_on_other_machines_are_told_to_name_their_host():
    def text(host):
        return invitation([f"/ip4/{host}/tcp/1/p2p/Qm"], SwarmOptions(), "runs/a", {})

    assert "On another machine" in text("192.0.2.1")
    assert "On another machine" not in text("127.0.0.1")
