"""One swarm, through all that happens to its peers."""

import contextlib
import math
import os
import signal

import pytest
from support.swarms import family, running

import surefoot
from surefoot.folder.folder import RunFolder

pytestmark = pytest.mark.xdist_group("swarm")


def learnt(folder):
    """The step, the weights and the moments. BatchNorm's statistics move with each local batch."""
    manifest = RunFolder(folder).resolve("last")
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    tensors = {
        name: each for name, each in manifest.tensors.items() if not name.endswith(statistics)
    }
    return {"step": manifest.step, **tensors}


@pytest.mark.slow
def test_peers_are_killed_go_bad_stop_and_come_back(peers, tmp_path):
    a = peers.train("a")
    address = peers.address("a")
    peers.until(lambda: peers.step("a") >= 5)

    # Newcomers get the state, though the swarm of one does not wait to be asked.
    b = peers.train("b", peers=address, options={"seed": 1})
    c = peers.train("c", peers=address)
    peers.together("a", "b", "c", steps=6)
    assert peers.events("b", "catch_up")[0]["step"] >= 5
    assert peers.log("b")[0]["step"] > 5

    def watched():
        view = peers.command("monitor", tmp_path / "a", "--once", "--json").end().json()
        return view if [bool(row["samples"]) for row in view["peers"]] == [True] * 3 else None

    view = peers.until(watched)
    names = [peers.events(name, "swarm")[0]["peer"] for name in "abc"]
    assert [row["peer"] for row in view["peers"]] == sorted(names)
    assert view["step"] > 5
    assert view["samples_per_second"] > 0
    assert 0 < view["loss"] < 2

    # One is killed. It leaves no process, the rest go on, and it returns as itself.
    helpers = family(c)
    assert any("p2pd" in helper.name() for helper in helpers)
    c.kill()
    peers.until(lambda: not running(helpers))
    peers.together("a", "b")
    missed, caught_up = peers.step("a"), len(peers.events("c", "catch_up"))
    c = peers.train("c", peers=address)
    peers.together("a", "b", "c")
    assert peers.events("c", "catch_up")[caught_up]["step"] >= missed
    assert len({start["peer"] for start in peers.events("c", "swarm")}) == 1
    assert peers.events("c", "resume")[0]["level"] == 3

    def recoveries():
        return len(peers.events("b", "rollback") + peers.events("b", "catch_up"))

    # One goes bad in each way, and is back in step with the same weights each time.
    peers.order("b", "gradient")
    assert "the gradient of" in peers.until(lambda: peers.events("b", "skip"))[0]["reason"]
    peers.together("a", "b", "c")
    for count, fault in enumerate(["weights", "moments"]):
        while not peers.events("b", "rollback")[count:]:
            # Catching up may happen to replace the bad moments before they are noticed.
            before = recoveries()
            peers.order("b", fault)
            peers.until(lambda: recoveries() > before)  # noqa: B023
        peers.together("a", "b", "c")
        peers.until(lambda: peers.log("b")[-1].get("swarm/drift", 1) < 1e-3)
    for name in "ac":
        assert not [e for kind in ("skip", "rollback", "refuse") for e in peers.events(name, kind)]
        assert all(math.isfinite(x["loss"] + x["grad_norm"]) for x in peers.log(name))

    # All stop, as a terminal or a scheduler asks it: the first peer first.
    helpers = family(a) + family(b) + family(c)
    os.killpg(a.pid, signal.SIGINT)
    c.send(signal.SIGUSR1)
    assert (a.wait(), c.wait()) == (128 + signal.SIGINT, 128 + signal.SIGUSR1)
    behind = surefoot.status(tmp_path / "a")["step"]
    assert behind >= peers.step("a")
    peers.until(lambda: peers.step("b") > behind + 3)
    for process in [b, *running(family(b))]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGTERM)
    assert b.wait() == 128 + signal.SIGTERM
    peers.until(lambda: not running(helpers))
    newest = learnt(tmp_path / "b")

    # The one furthest behind starts first, at its old address. The newest state wins.
    a = peers.train("a", min_peers=3)  # so that neither takes a step
    assert peers.address("a", start=1) == address
    b = peers.train("b", peers=address, min_peers=3, options={"seed": 1})
    peers.until(lambda: any(e["step"] == newest["step"] for e in peers.events("a", "catch_up")))
    for peer in (a, b):
        peer.send(signal.SIGTERM)
        assert peer.wait() == 128 + signal.SIGTERM
    for name in "ab":
        assert learnt(tmp_path / name) == newest
