"""Who may join a swarm, and whose gradient counts."""

import shutil

import pytest
import torch
from support.training import logged, trainer
from torch import nn

import surefoot
from surefoot.strategies.swarm.outliers import Size, outliers

pytestmark = pytest.mark.xdist_group("swarm")

LM = ("objective=masked", "width=16", "heads=2", "layers=1", "context=16", "valid_tokens=512")
BRIEF = ("strategy=swarm", "strategy.matchmaking=1", "strategy.timeout=2")


def test_only_the_invited_join(peers, tmp_path):
    invitation = tmp_path / "keys" / "team"
    peers.train("a", invitation=invitation, min_peers=2)
    address = peers.address("a")
    assert invitation.stat().st_mode & 0o777 == 0o600
    peers.train("b", peers=address, invitation=invitation)
    peers.together("a", "b")

    def join(*words):
        words = (*LM, *BRIEF, f"strategy.peers={address}", *words)
        return peers.command("train", "lm", "--out", tmp_path / "stranger", *words).end().refused()

    assert "members-only" in join()
    assert "may be members-only" in join("strategy.open=true")
    other = tmp_path / "other"
    assert "copy that file" in join(f"strategy.invitation={other}") and not other.exists()
    other.write_text("surefoot-invitation-" + "0" * 64)
    assert "another invitation" in join(f"strategy.invitation={other}")

    view = peers.command("monitor", tmp_path / "a", "--once", "--json").end().json()
    assert view["live_peers"] == 2
    secret = invitation.read_bytes().strip()[-64:]
    assert not any(secret in f.read_bytes() for f in (tmp_path / "a").glob("*.json*"))


@pytest.mark.parametrize("members_only", [True, False])
def test_the_state_is_served_to_a_peer_outside_the_dht_only_if_the_swarm_is_open(
    peers, tmp_path, members_only
):
    """hivemind's authorisation does not cover the averagers, so their own check is tested."""
    peers.train("a", min_peers=2, open=not members_only)
    address = peers.address("a")

    def ask():
        import asyncio

        from hivemind.p2p import P2P, PeerID
        from hivemind.proto.averaging_pb2 import DownloadRequest

        from surefoot.strategies.swarm import helpers
        from surefoot.strategies.swarm.averagers import States

        async def parts():
            p2p = await P2P.create([address], host_maddrs=None, no_listen=True)
            try:
                there = PeerID.from_base58(address.rpartition("/")[2])
                stub = States.get_stub(p2p, there, namespace=(tmp_path / "a.prefix").read_text())
                return [each async for each in await stub.rpc_download_state(DownloadRequest())]
            finally:
                await p2p.shutdown()

        helpers.become_helper("/tmp")
        with helpers.tied():
            assert bool(asyncio.run(parts())) != members_only

    assert peers.fork(ask).wait() == 0


@pytest.fixture(autouse=True)
def noted_prefix(peers, tmp_path, monkeypatch):
    from surefoot.strategies.swarm.averagers import States

    start = States.__init__

    def noting(self, *args, prefix, **options):
        (tmp_path / "a.prefix").write_text(prefix)
        start(self, *args, prefix=prefix, **options)

    monkeypatch.setattr(States, "__init__", noting)


def test_making_an_invitation_is_announced_once(tmp_path, caplog):
    from surefoot.strategies.swarm.members import secret_in

    assert len({secret_in(tmp_path / "team", founding=True) for _ in range(2)}) == 1
    assert caplog.text.count(f"Made a new invitation, {tmp_path / 'team'}.") == 1


def test_by_default_only_those_who_have_the_founders_invitation_join(peers, tmp_path, monkeypatch):
    peers.train("a", min_peers=3)
    peers.train("b", peers=peers.address("a"), min_peers=3)  # the same user's
    address, invitation = peers.address("b"), peers.events("a", "swarm")[0]["invitation"]
    assert invitation.startswith(str(tmp_path / "state"))
    assert peers.command("monitor", address, "--once", "--json").end().json()["live_peers"] == 2

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    words = ("--out", tmp_path / "stranger", *LM, *BRIEF, f"strategy.peers={address}")
    assert "no invitation" in peers.command("train", "lm", *words).end().refused()
    peers.train("c", peers=address, invitation=shutil.copy(invitation, tmp_path / "sent"))
    peers.together("a", "b", "c", steps=1)


def test_an_open_swarm_says_so_and_has_others_join_as_open(peers, tmp_path):
    words = ("--out", tmp_path / "a", *LM, "strategy=swarm", "steps=1")
    said = peers.command("train", "lm", *words, "strategy.open=true").end().ok().err
    assert "The swarm is open" in said and "strategy.open=true" in said
    assert not (tmp_path / "state" / "surefoot" / "invitations").exists()
    words += ("strategy.open=false",)
    inside = f"strategy.invitation={tmp_path}/a/team"
    assert "inside the run folder" in peers.command("train", "lm", *words, inside).end().refused()


@pytest.mark.parametrize("compression", [None, "8bit"])
def test_labels_in_the_wrong_unit_are_left_out_and_named(peers, tmp_path, compression):
    x = torch.randn(64, 40, generator=torch.Generator().manual_seed(0))
    truth = torch.linspace(-1, 1, 40)[:, None]

    def fit(name, unit, **swarm):
        strategy = {"name": "swarm", "min_peers": 2, "compression": compression, **swarm}
        trainer(
            tmp_path / name,
            lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
            lambda: nn.Linear(40, 1),
            optimizer={"name": "SGD", "lr": 0.2},
            batch_size=64,
            strategy=strategy,
        ).fit(torch.utils.data.TensorDataset(x, unit * x @ truth), steps=6)

    first = peers.fork(fit, "a", 1)
    second = peers.fork(fit, "b", -100, peers=peers.address("a"))
    assert (first.wait(), second.wait()) == (0, 0)
    losses = [loss for _, loss in logged(tmp_path / "a")]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.1 * losses[0]
    torch.testing.assert_close(*(surefoot.load_weights(tmp_path / name) for name in "ab"))
    # The outlier follows only if it could read the mean that it was sent.
    assert max(drift for _, drift in logged(tmp_path / "a", "swarm/drift")) < 0.05
    culprit = peers.events("b", "swarm")[0]["peer"]
    for name in "ab":
        assert [event["peer"] for event in peers.events(name, "outlier")] == [culprit]


@pytest.mark.parametrize("target_too", [True, False])
def test_inputs_in_the_wrong_unit_do_not_reach_the_others_statistics(peers, tmp_path, target_too):
    """With the right targets, BatchNorm hides the unit from the gradient."""
    x = 1 + torch.randn(256, 4, generator=torch.Generator().manual_seed(0))

    def fit(name, unit, **swarm):
        trainer(
            tmp_path / name,
            lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
            lambda: nn.BatchNorm1d(4, momentum=1.0),
            batch_size=256,
            strategy={"name": "swarm", "min_peers": 2, **swarm},
        ).fit(torch.utils.data.TensorDataset(unit * x, unit * x if target_too else x), steps=2)

    first = peers.fork(fit, "a", 1)
    second = peers.fork(fit, "b", 1000, peers=peers.address("a"))
    assert (first.wait(), second.wait()) == (0, 0)
    assert bool(peers.events("a", "outlier")) == target_too
    weights = surefoot.load_weights(tmp_path / "a")
    torch.testing.assert_close(weights["running_mean"], x.mean(0))
    torch.testing.assert_close(weights["running_var"], x.var(0))


def test_a_peer_that_fetches_an_outliers_state_keeps_its_own_buffers():
    from surefoot.strategies.swarm.replica import Replica

    theirs, mine = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    theirs.weight.data.fill_(2), theirs.running_var.fill_(1e6)
    server = Replica({"model": theirs}, [theirs.weight], ())
    server.sound = server.is_outlier = True
    Replica({"model": mine}, [mine.weight], ()).adopt(*server.pack(), at_least=0)
    assert (mine.weight.item(), mine.running_var.item()) == (2, 1)


@pytest.mark.parametrize(
    ("sizes", "found"),
    [
        ([(1, 1, 8), (9, 9, 8)], []),
        ([(1, 1, 8), (11, 11, 8)], [1]),
        ([(0.01, 1, 8), (2, 2, 8)], []),  # one easy batch
        ([(1, 1, 400), (30, 30, 4)], []),  # a slow peer's few samples
        ([(0.01, 0.01, 8), (1, 1, 8), (2, 2, 8)], []),
        ([(1, 1, 8), (2, 2, 8), (1, 1, 8), (50, 50, 8), (60, 60, 8)], [3, 4]),
    ],
)
def test_who_is_an_outlier(sizes, found):
    said = {
        i: {"gradient": list(Size("a", 1.0 * n, 1.0 * u, s))} for i, (n, u, s) in enumerate(sizes)
    }
    assert list(outliers({**said, "old": {}, "odd": {"gradient": [1]}})) == found


def test_eight_bits_keep_large_and_small_numbers_to_five_percent():
    from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor

    from surefoot.strategies.swarm.compression import EightBits

    values = torch.logspace(-4, 0, 8000) * torch.tensor([1, -1, 0, 1]).repeat(2000)
    for tensor in (values, 0 * values):
        sent = EightBits().compress(tensor, None)
        assert len(sent.buffer) < 0.3 * len(serialize_torch_tensor(tensor).buffer)
        torch.testing.assert_close(deserialize_torch_tensor(sent), tensor, rtol=0.05, atol=0)
