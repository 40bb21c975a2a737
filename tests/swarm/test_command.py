"""Swarms of the lm recipe, started as users start them."""

import re
import shlex

import pytest
import torch
from support.command import surefoot as command
from support.swarms import TINY, distance, family, printed, running

import surefoot
from surefoot.recipes.lm.models import build_model
from surefoot.recipes.lm.settings import Settings

pytestmark = pytest.mark.xdist_group("swarm")


def test_three_peers_join_by_the_printed_command_and_end_with_one_model(peers, tmp_path):
    swarm = ("strategy=swarm", "strategy.min_peers=3", "strategy.compression=fp16")
    settings = (*TINY, "steps=24", "lr=0.02", "eval_every=8", "save_every=8", "keep=9", *swarm)
    first = peers.command("train", "lm", "--out", tmp_path / "a", *settings)
    line = peers.until(lambda: re.search(r"surefoot (train lm .*)\n", printed(first)))[1]

    def joining(name, *words):
        return peers.command(*shlex.split(line), "--out", tmp_path / name, *words)

    refusal = joining("b", "width=32", "lr=0.5").end().refused()
    assert "config.width is 16 in the swarm, and 32 here" in refusal
    assert "lr is 0.02 in the swarm, and 0.5 here" in refusal
    assert "model is '" in refusal

    second = joining("b", "seed=1", "micro_batch_size=8")  # the refusal left nothing in its way
    peers.address("b")
    shown = peers.command("monitor", peers.address("a"), "--once").end().ok().out
    assert "2 live peers" in shown
    assert peers.events("b", "swarm")[0]["peer"] in shown
    helpers = family(first) + family(second)
    sockets = [each for helper in running(helpers) for each in helper.net_connections("inet")]
    assert {address.ip for each in sockets for address in (each.laddr, each.raddr) if address} == {
        "127.0.0.1"
    }

    third = joining("c", "strategy.client_mode=true")
    for peer in (first, second, third):
        ended = peer.end().ok()
        assert "Validation loss after 24 steps" in ended.out
        assert "Traceback" not in ended.err, ended.err
    peers.until(lambda: not running(helpers))
    assert peers.events("c", "swarm")[0]["addresses"] == []
    assert distance(*(tmp_path / name for name in "abc")) < 1e-3

    logs = [{line["step"]: line for line in peers.log(name) if "loss" in line} for name in "abc"]
    shared = sorted(set.intersection(*map(set, logs)))
    assert len(shared) >= 12
    for step in shared:
        lines = [log[step] for log in logs]
        assert len({line["loss"] for line in lines}) == 3  # each on samples of its own
        assert {line["swarm/samples"] for line in lines} == {sum(x["peer/samples"] for x in lines)}
        assert len({line["lr"] for line in lines}) == 1
    mine = list(logs[0].values())
    assert mine[-1]["peer/samples_so_far"] == sum(line["peer/samples"] for line in mine)
    assert surefoot.status(tmp_path / "a")["metrics"]["valid/loss"] < mine[0]["loss"] - 1.5
    kept = [each["step"] for each in surefoot.status(tmp_path / "a")["checkpoints"]]
    assert {step for step in logs[0] if step % 8 == 0} <= set(kept)
    assert not [path for path in (tmp_path / "a").rglob("*") if ".key" in path.name]
    keys = list((tmp_path / "state").rglob("*.key"))
    assert len(keys) == 3
    assert not any(key.stat().st_mode & 0o077 for key in keys)


def test_an_old_backup_joins_at_its_saved_step_and_not_its_optimizers(peers, tmp_path):
    torch.manual_seed(5)
    model = build_model(Settings(**dict(word.split("=") for word in TINY)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    for _ in range(3):
        model(torch.arange(16)[None]).square().mean().backward()
        optimizer.step()
    rotary = {"rotary.cos": torch.ones(128, 4), "rotary.sin": torch.zeros(128, 4)}
    old = {
        "model": {**model.state_dict(), **rotary},
        "training": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "local_step": 40,
    }
    torch.save(old, tmp_path / "state.zip")
    command("import", tmp_path / "state.zip", "--out", tmp_path / "old").ok()

    settings = (*TINY, "steps=43", "strategy=swarm", "strategy.min_peers=2")
    new = peers.command("train", "lm", "--out", tmp_path / "new", *settings)
    join = f"strategy.peers={peers.address('new')}"
    peers.command("train", "lm", "--out", tmp_path / "old", *settings, join).end().ok()
    new.end().ok()
    assert peers.events("new", "catch_up")[0]["step"] == 40
    assert min(line["step"] for line in peers.log("new") + peers.log("old")) == 41
    assert distance(tmp_path / "new", tmp_path / "old") < 1e-5
    for key, value in surefoot.load_weights(tmp_path / "new").items():
        assert 0 < (value - old["model"][key]).abs().max() < 0.05
