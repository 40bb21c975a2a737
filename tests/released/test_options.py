"""The released options of strategies and trackers, given as a user gives them."""

import contextlib
import json
from importlib.util import find_spec

import pytest
from released.jobs import Augmented, network, noisy_loss
from support.distributed import on_ranks
from support.processes import Child
from support.zero import forking

import surefoot

# Making a Trainer checks its options, and opens no socket.
PEER = "/ip4/127.0.0.1/tcp/31337/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7D"
STRATEGIES = {
    "auto": [{}],
    "single": [{}],
    "ddp": [{}, {"bucket_mb": 0.5}],
    "fsdp": [{}, {"blocks": False}],
    "deepspeed": [
        {},
        *({"stage": stage} for stage in (1, 2, 3)),
        {"config": {"zero_optimization": {"stage": 1}}},
        {"config": "zero.json"},
    ],
    "swarm": [
        {},
        {"peers": PEER, "prefix": "ours", "client_mode": True, "compression": "none"},
        {"peers": [PEER], "identity": "peer.key", "min_peers": 2, "compression": "fp16"},
        {"host": "127.0.0.1", "port": 31338, "announce": "127.0.0.1"},
        {"matchmaking": 2, "timeout": 30.5},
        {"matchmaking": "2s", "timeout": "1min"},
    ],
}
TRACKERS = {
    "csv": [{}, {"path": "log.csv", "wait": 1}],
    "tensorboard": [{}, {"path": "boards", "wait": 1}],
    "mlflow": [{}, {"uri": "file:store", "experiment": "a", "run_name": "b", "wait": 1}],
    "wandb": [
        {},
        {"path": "files", "project": "a", "entity": "b", "group": "c", "run_name": "d", "wait": 1},
        {"mode": "offline"},
        {"mode": "online"},
    ],
}
PACKAGES = {"swarm": "hivemind", **{n: n for n in ("deepspeed", "tensorboard", "mlflow", "wandb")}}


def need(name):
    if name in PACKAGES and find_spec(PACKAGES[name]) is None:
        pytest.skip(f"{name} needs {PACKAGES[name]}, which is not installed")


def make(folder="run", **options):
    return surefoot.Trainer(
        folder, network, noisy_loss, batch_size=6, seed=0, progress=False, device="cpu", **options
    )


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 1}}')


def assert_takes_only_what_it_knows(name, released, give):
    def check():
        give(name)
        for options in released:
            give({"name": name, **options})
        with pytest.raises(surefoot.SurefootError, match="unheard_of"):
            give({"name": name, "unheard_of": 1})

    need(name)
    assert Child(check).wait() == 0


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_takes_its_released_options(name):
    assert_takes_only_what_it_knows(name, STRATEGIES[name], lambda spec: make(strategy=spec))


@pytest.mark.parametrize("name", TRACKERS)
def test_a_tracker_takes_its_released_options(name):
    assert_takes_only_what_it_knows(name, TRACKERS[name], lambda spec: make(trackers=[spec]))


@pytest.mark.parametrize(
    ("name", "default", "other", "processes"),
    [
        ("ddp", {"bucket_mb": 25}, {"bucket_mb": 24}, 3),  # On two, it cannot change the bits.
        ("fsdp", {"blocks": True}, {"blocks": False}, 1),
        ("deepspeed", {"stage": 2}, {"stage": 1}, 1),
    ],
)
def test_a_default_that_decides_the_bits_is_the_released_one(
    tmp_path, name, default, other, processes
):
    def work(rank):
        for folder, options in {"unset": {}, "default": default, "other": other}.items():
            make(folder, strategy={"name": name, **options}).fit(Augmented(), steps=1)

    def recorded(folder):
        return json.loads((tmp_path / folder / "run.json").read_text())["environment"]

    need(name)
    with forking() if name == "deepspeed" else contextlib.nullcontext():
        on_ranks(processes, tmp_path / "logs", work)
    assert recorded("unset") == recorded("default") != recorded("other")


def test_a_swarm_waits_for_the_released_times():
    """The timeout is at least twice the matchmaking, so each one's limit shows the other: 60, 5."""

    def check():
        for key, limit, beyond in [("matchmaking", 30, 30.01), ("timeout", 10, 9.99)]:
            make(strategy={"name": "swarm", key: limit})
            with pytest.raises(surefoot.SurefootError, match="matchmaking"):
                make(strategy={"name": "swarm", key: beyond})

    need("swarm")
    assert Child(check).wait() == 0
