"""A peer that helps with averaging, and does not train."""

import json
import os

import pytest
import torch
from support.training import cross_entropy, seeded, trainer
from torch import nn

import surefoot

pytestmark = pytest.mark.xdist_group("swarm")


def test_an_assistant_takes_part_in_steps_and_changes_none(peers, tmp_path):
    x = torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(0))
    data = {name: (rows, (rows.sum(1) > 0).long()) for name, rows in zip("ab", x, strict=True)}

    def build():
        return seeded(lambda: nn.Linear(40, 2))

    def fit(name, **swarm):
        strategy = {"name": "swarm", "min_peers": 2, "matchmaking": 2, **swarm}
        options = {"optimizer": {"name": "SGD", "lr": 0.01}, "save_every": 1, "keep": 10**6}
        job = trainer(tmp_path / name, cross_entropy, build, strategy=strategy, **options)
        job.fit(torch.utils.data.TensorDataset(*data[name]), steps=10**6)

    def assisted():
        return [line for line in peers.log("a") if line.get("swarm/assistants")]

    peers.fork(fit, "a")
    assistant = peers.command("monitor", peers.address("a"), "--assist", "--every", 1, "--json")
    peers.until(lambda: os.fstat(assistant._outputs[0].fileno()).st_size)
    peers.fork(fit, "b", peers=peers.address("a"), client_mode=True)
    peers.until(lambda: len(assisted()) >= 3)
    shown = lambda: os.pread(assistant._outputs[0].fileno(), 1 << 20, 0).splitlines()  # noqa: E731
    peers.until(lambda: json.loads(shown()[-1])["assisted"] >= 3)

    assistant.kill()  # the two go on without it
    peers.together("a", "b", steps=2)
    peers.end()
    step = assisted()[1]["step"]
    lines = {n: next(each for each in peers.log(n) if each["step"] == step) for n in data}
    assert lines["a"]["swarm/peers"] == 2
    model = build()
    model.load_state_dict(surefoot.load_weights(tmp_path / "a", step - 1))
    total = sum(lines[n]["peer/samples"] * cross_entropy(model, data[n]) for n in data)
    (total / lines["a"]["swarm/samples"]).backward()
    for name in data:
        after = surefoot.load_weights(tmp_path / name, step)
        for key, parameter in model.named_parameters():
            torch.testing.assert_close(after[key], parameter.detach() - 0.01 * parameter.grad)
