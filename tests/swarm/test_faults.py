"""Faults in a peer's backups, its helpers and its connections."""

import os
import shutil
import signal
import socket
import time

import psutil
import pytest
import torch
from support.processes import die
from support.swarms import TINY, family, job, running
from support.training import cross_entropy, kept

import surefoot
from surefoot.errors import StorageError, SurefootError, TrainingError
from surefoot.folder.staging import Staging
from surefoot.folder.verify import verify

pytestmark = pytest.mark.xdist_group("swarm")


@pytest.mark.parametrize("fault", ["stalls", "dies"])
def test_a_joiner_applies_nothing_from_a_server_that_fails_half_way(peers, tmp_path, fault):
    def server():
        from hivemind.averaging import averager

        def half_way(tensor):
            parts = list(whole(tensor, 512))
            yield from parts[: len(parts) // 2]
            (tmp_path / "sent").touch()
            if fault == "dies":
                os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)

        job(tmp_path / "server", {}, steps=30, loss_fn=cross_entropy)
        whole, averager.split_for_streaming = averager.split_for_streaming, half_way
        job(tmp_path / "server", {"min_peers": 9})

    def loss_fn(model, batch):
        if not (tmp_path / "first.pt").exists():
            torch.save(model.state_dict(), tmp_path / "first.pt")
        return cross_entropy(model, batch)

    peers.fork(server)
    address, options = peers.address("server", start=1), {"steps": 3, "loss_fn": loss_fn, "keep": 9}
    assert peers.train("joiner", peers=address, timeout=6, options=options).wait() == 0
    assert (tmp_path / "sent").exists()
    assert [line["step"] for line in peers.log("joiner")] == [1, 2, 3]
    own = surefoot.load_weights(tmp_path / "joiner", 0)
    torch.testing.assert_close(dict(torch.load(tmp_path / "first.pt")), own, rtol=0, atol=0)


def test_a_kill_during_a_backup_leaves_the_one_before(peers, tmp_path):
    def dying():
        def commit(staging, manifest):
            if manifest.step == 10:
                die()
            whole(staging, manifest)

        whole, Staging.commit = Staging.commit, commit
        job(tmp_path / "a", {}, keep=1)

    assert peers.fork(dying).wait() == -signal.SIGKILL
    assert kept(tmp_path / "a") == [5]
    assert not verify(tmp_path / "a").damage
    assert peers.train("a", options={"steps": 12, "keep": 1}).wait() == 0
    assert [event["step"] for event in peers.events("a", "resume")] == [5]
    assert [line["step"] for line in peers.log("a")] == list(range(1, 13))


def test_a_peer_stops_if_it_keeps_going_bad_or_has_no_backup(peers, tmp_path):
    def failing():
        def always(model, batch, info):
            if info.step == 7:
                next(model.parameters()).data[0] = float("nan")
            return cross_entropy(model, batch)

        def without_backup(model, batch, info):
            if info.step == 7:
                shutil.rmtree(tmp_path / "a" / "checkpoints" / "step-00000000")
                (tmp_path / "a" / "checkpoints" / "step-00000005" / "manifest.json").unlink()
            return always(model, batch, info)

        with pytest.raises(TrainingError, match="weight is not finite at step 7, after 5 returns"):
            job(tmp_path / "a", {}, loss_fn=always)
        with pytest.raises(StorageError, match="no sound checkpoint"):
            job(tmp_path / "a", {}, loss_fn=without_backup)

    assert peers.fork(failing).wait() == 0
    assert [event["to"] for event in peers.events("a", "rollback")] == [5] * 5


def test_a_peer_that_loses_its_daemon_stops_and_so_does_its_client(peers, tmp_path):
    def train(name, *words):
        swarm = ("strategy=swarm", "strategy.min_peers=3", "strategy.matchmaking=2", *words)
        return peers.command("train", "lm", "--out", tmp_path / name, *TINY, *swarm)

    peer = train("a")
    joining = (f"strategy.peers={peers.address('a')}", "strategy.client_mode=true")
    client = train("client", *joining, "strategy.timeout=5")
    peers.until(lambda: peers.events("client", "swarm"))
    helpers = family(peer)
    next(helper for helper in helpers if "p2pd" in helper.name()).kill()
    ended = peer.end()
    assert ended.status == 1
    assert "surefoot: One of this peer's helper processes ended" in ended.err
    ended = client.end()
    assert ended.status == 1
    assert "a peer in client mode cannot train alone" in ended.err
    peers.until(lambda: not running(helpers))


def test_a_key_in_use_is_refused_by_daemons_that_ask_nothing_of_the_network(peers, tmp_path):
    key, commands = tmp_path / "shared.key", tmp_path / "commands"

    def recording(name, **swarm):
        from hivemind.p2p import P2P

        def record(*args, **kwargs):
            with commands.open("a") as file:
                print(*made(*args, **kwargs), file=file)
            return made(*args, **kwargs)

        made, P2P._make_process_args = P2P._make_process_args, staticmethod(record)
        job(tmp_path / name, {"min_peers": 9, **swarm})

    def twin():
        with pytest.raises(SurefootError, match="Another peer of this swarm uses the key"):
            recording("twin", identity=key, peers=address)

    peers.fork(recording, "a", identity=key)
    address = peers.address("a")
    assert peers.fork(twin).wait() == 0
    first, checking = (line.split() for line in commands.read_text().splitlines())
    for words in (first, checking):
        assert {"-natPortMap=0", "-autonat=0", "-relay=0", "-autoRelay=0"} <= set(words)
        assert any(word.startswith("-hostAddrs=/ip4/127.0.0.1/") for word in words)
    assert "-b=0" in first
    assert f"-bootstrapPeers={address}" in checking


def test_a_wait_ends_on_time_and_a_stopped_peers_address_is_named(peers, tmp_path):
    waiting = peers.train("a", min_peers=2)
    address = peers.address("a")
    port = int(address.split("/")[4])

    def on_the_same_port():
        with pytest.raises(SurefootError, match=f"Cannot listen on 127.0.0.1, port {port}"):
            job(tmp_path / "b", {"port": port})

    def joining():
        with pytest.raises(SurefootError, match=f"No peer answered at {address}"):
            job(tmp_path / "b", {"peers": address, "matchmaking": 0.5, "timeout": 1})
        assert not running(psutil.Process().children(recursive=True))

    assert peers.fork(on_the_same_port).wait() == 0
    waiting.send(signal.SIGTERM)
    assert waiting.wait() == 128 + signal.SIGTERM
    with socket.socket() as held:  # so that nothing else can be at that address
        held.bind(("127.0.0.1", port))
        assert peers.fork(joining).wait() == 0
    assert peers.train("a", min_peers=2, options={"max_time": 2}).wait() == 75
    assert peers.log("a") == []
