"""What peers read from each other, and options, with bad values in each."""

import json
import math
import time

import pytest
import torch
from support.command import surefoot as command
from support.training import Augmented, cross_entropy, noisy_model, trainer

from surefoot import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.strategies.swarm import metrics, terms
from surefoot.strategies.swarm.identity import Identity
from surefoot.strategies.swarm.options import SwarmOptions
from surefoot.strategies.swarm.replica import Replica, Unusable

pytestmark = pytest.mark.xdist_group("swarm")

RECORD = {
    "step": 7,
    "samples_per_second": 10.0,
    "samples_accumulated": 8,
    "loss": 6.0,
    "mini_steps": 2,
}
BAD_RECORDS = [
    "text",
    [RECORD],
    {"step": 99},
    *({**RECORD, "step": 99, "loss": loss} for loss in (math.nan, -math.inf, 1e308, "1", None)),
    {**RECORD, "step": 99, "samples_per_second": math.inf},
    {**RECORD, "step": 99, "samples_per_second": -1.0},
    {**RECORD, "step": 99, "mini_steps": 0},
    {**RECORD, "step": 99.0},
    {**RECORD, "step": True},
]


def test_the_overview_sums_current_records_and_ignores_bad_ones():
    records = {
        b"a": RECORD,
        b"b": {**RECORD, "step": 6, "loss": 2.0, "mini_steps": 6, "samples_per_second": 5.0},
        b"late": {**RECORD, "step": 2},
        **{b"%d" % index: bad for index, bad in enumerate(BAD_RECORDS)},
    }
    view = metrics.overview(records, [b"a", b"joining"])
    totals = [view[key] for key in ("step", "live_peers", "samples_per_second", "loss")]
    assert totals == [7, 4, 15.0, 1.0]
    rows = {row["peer"]: row for row in view["peers"]}
    assert rows[metrics.name_of(b"a")]["loss"] == 3.0
    assert rows[metrics.name_of(b"joining")]["step"] is None
    assert metrics.overview({}, [])["step"] is None


def test_only_its_owner_writes_a_record_and_it_expires(peers, tmp_path):
    def check():
        from hivemind.utils import get_dht_time

        from surefoot.strategies.swarm.node import Node

        mine, other = (Identity.of(RunFolder(tmp_path / name), None) for name in "ab")
        with Node(SwarmOptions(), mine) as node:
            until = get_dht_time() + 600
            node.dht.store("surefoot_metrics", RECORD, until, subkey=other.owner)
            node.dht.store("surefoot_metrics", RECORD, until, subkey=b"nobody")
            node.post("surefoot_metrics", RECORD, 600)
            node.post("brief", RECORD, 1)
            assert peers.until(lambda: node.read("surefoot_metrics")) == {mine.owner: RECORD}
            node.flush()
            peers.until(lambda: node.read("brief") == {})

    assert peers.fork(check).wait() == 0


def test_a_slow_steps_record_stays_up_and_does_not_hide_the_next(peers, tmp_path):
    def check():
        from surefoot.strategies.swarm.node import Node

        mine = Identity.of(RunFolder(tmp_path / "a"), None)
        with Node(SwarmOptions(), mine) as node:
            node.post("steps", "slow", 1, renew_for=600)
            node.flush()
            time.sleep(1.2)
            peers.until(lambda: node.read("steps") == {mine.owner: "slow"})
            node.post("steps", "quick", 1, renew_for=0.1)
            peers.until(lambda: node.read("steps") == {})

    assert peers.fork(check).wait() == 0


def replica(seed, steps):
    torch.manual_seed(seed)
    model = noisy_model()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        cross_entropy(model, (Augmented().x, Augmented().y)).backward()
        optimizer.step()
    made = Replica({"model": model, "optimizer": optimizer}, list(model.parameters()), [])
    made.step, made.sound = steps, True
    return made


def test_a_state_is_adopted_whole_or_not_at_all(peers):
    def check():
        server, joiner = replica(0, 3), replica(1, 0)
        (header, data), (own_header, own_data) = server.pack(), joiner.pack()
        changed = data.clone()
        changed[-20] += 1
        fields = json.loads(header)
        bad = [
            (header, data[: len(data) // 2]),
            (header, changed),
            (None, data),
            ("[]", data),
            (json.dumps({**fields, "step": 1}), data),
            (json.dumps({**fields, "trees": {"model": fields["trees"]["model"]}}), data),
            (header.replace('"0.bias"', '"9.bias"'), data),
        ]
        for received in bad:
            with pytest.raises(Unusable):
                joiner.adopt(*received, at_least=2)
            assert joiner.pack()[0] == own_header
        joiner.adopt(header, data, at_least=2)
        assert joiner.pack()[0] == header != own_header
        assert not torch.equal(data[:64], own_data[:64])

        server.parameters[0].data[0] = math.nan
        with pytest.raises(Unusable, match="not finite"):
            server.pack()
        server._exempt.add("model/0.weight")
        with pytest.raises(Unusable, match="not finite"):
            joiner.adopt(*server.pack(), at_least=2)

    assert peers.fork(check).wait() == 0


def test_terms_ignore_garbage_and_show_a_strangers_text_harmlessly(caplog):
    mine = {"batch_size": 8}
    terms.check(mine, None, [b"\xff", 5, "[]", '{"terms": 3, "data": 1}'])
    theirs = terms.record({"batch_size": 16, "\x1b[2J": "\x1b"}, None)
    with pytest.raises(SurefootError, match="batch_size is 16 in the swarm, and 8 here") as error:
        terms.check(mine, None, [theirs])
    assert "\x1b" not in str(error.value)
    terms.check(mine, "mine", [theirs, terms.record(mine, "theirs")])
    assert "other data" in caplog.text


@pytest.mark.parametrize(
    ("swarm", "options", "message"),
    [
        ({}, {"elastic_bits": True, "micro_batch_size": 2}, "elastic_bits=True works with"),
        ({}, {"spike": True}, "spike needs a run that repeats"),
        ({}, {"deterministic": True}, "deterministic needs a run that repeats"),
        ({}, {"optimizer": "SparseAdam"}, "dense"),
        ({"peer": "x"}, {}, "Did you mean 'peers'"),
        ({"peers": "127.0.0.1:4000"}, {}, "is not a peer's address"),
        ({"client_mode": True}, {}, "cannot start a swarm"),
        ({"prefix": "a.b"}, {}, "prefix"),
        ({"host": "my laptop"}, {}, "is an IP address"),
        ({"port": 70000}, {}, "at most 65535"),
        ({"announce": "127.0.0.1"}, {}, "needs a port"),
        ({"compression": "zip"}, {}, "fp16"),
        ({"timeout": "6s"}, {}, "at least twice"),
        ({"identity": "run/peer.key"}, {}, "inside the run folder"),
        ({"identity": "notes.txt"}, {}, "is not a peer's private key"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(
    peers, tmp_path, monkeypatch, swarm, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(SurefootError, match=message):
        trainer("run", strategy={"name": "swarm", **swarm}, **options).fit(Augmented())
    assert not (tmp_path / "run").exists()


def test_the_monitor_refuses_what_is_not_a_peer(tmp_path):
    trainer(tmp_path).fit(Augmented(), steps=1)
    assert "not the folder of a swarm's peer" in command("monitor", tmp_path).refused()
    assert "not a peer's address" in command("monitor", "/ip4/127.0.0.1/tcp/1").refused()
