"""What a collaborative step computes."""

import pytest
import torch
import torch.nn.functional as F
from support.swarms import distance
from support.training import cross_entropy, logged, seeded, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import surefoot

pytestmark = pytest.mark.xdist_group("swarm")


def plain():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def samples(count, seed):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x.sum(1) > 0).long())


def weighted(model, batch):
    x, y = batch
    weights = 1.0 + 4 * y
    losses = F.cross_entropy(model(x), y, reduction="none")
    return surefoot.Loss((losses * weights).sum() / weights.sum(), weight=weights.sum())


def test_a_swarm_of_one_trains_as_one_process_does(peers, tmp_path):
    def fit(name, epochs=12, **options):
        head = surefoot.Phase(
            "head", when=lambda info: info.step < 4, parameters=lambda m: m[2].parameters()
        )
        trainer(
            tmp_path / name,
            weighted,
            plain,
            phases=[head, surefoot.Phase("all")],
            optimizer={"name": "AdamW", "lr": 0.05},
            scheduler={"name": "linear", "warmup": 2, "total": 16},
            batch_size=24,
            clip_norm=0.2,
            **options,
        ).fit(samples(24, 0), samples(8, 1), epochs=epochs)

    def in_two_starts():
        fit("swarm", 6, strategy="swarm", micro_batch_size=5)
        fit("swarm", strategy="swarm", micro_batch_size=8)

    assert peers.fork(in_two_starts).wait() == 0
    fit("single")
    assert distance(tmp_path / "single", tmp_path / "swarm") < 1e-5
    for key in ("loss", "lr", "grad_norm", "valid/loss"):
        expected = dict(logged(tmp_path / "single", key))
        assert dict(logged(tmp_path / "swarm", key)) == pytest.approx(expected, rel=1e-4)
    losses = dict(logged(tmp_path / "swarm"))
    assert losses[12] < 0.7 * losses[1]


def test_a_peer_takes_loaders_token_budgets_and_half_precision(peers, tmp_path):
    def fit(name, data, batch_size, precision="fp32", **loading):
        options = {"strategy": "swarm", "batch_size": batch_size, "precision": precision}
        trainer(tmp_path / name, cross_entropy, plain, **options).fit(data, steps=3, **loading)

    def each():
        data = samples(24, 0)
        fit("loader", DataLoader(data, batch_size=6, num_workers=1), None, "fp16")
        fit("tokens", data, 8, lengths=[5] * 24, max_tokens=20)

    assert peers.fork(each).wait() == 0
    assert logged(tmp_path / "loader", "swarm/samples") == [(1, 6), (2, 6), (3, 6)]
    assert logged(tmp_path / "tokens", "swarm/samples") == [(1, 8), (2, 8), (3, 8)]


def test_two_peers_step_by_the_weighted_mean_and_mend_their_drift(peers, tmp_path):
    data, weights = {"a": samples(8, 1), "b": samples(8, 2)}, {"a": 1, "b": 7}

    def build():
        model = seeded(plain)
        model.register_buffer("seen", torch.zeros(()))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model

    def fit(name, **swarm):
        def loss_fn(model, batch):
            model.seen.fill_(weights[name])
            return surefoot.Loss(cross_entropy(model, batch), weight=weights[name])

        class Astray:
            def after_step(self, trainer, values):
                if name == "b" and trainer.step == 1:
                    trainer.model[0].weight.data += 0.1

        strategy = {"name": "swarm", "min_peers": 2, **swarm}
        options = {"optimizer": {"name": "SGD", "lr": 1.0}, "save_every": 1, "keep": 9}
        options |= {"clip_norm": 0.1, "callbacks": [Astray()], "strategy": strategy}
        trainer(tmp_path / name, loss_fn, build, **options).fit(data[name], steps=5)

    first = peers.fork(fit, "a")
    second = peers.fork(fit, "b", peers=peers.address("a"))
    assert (first.wait(), second.wait()) == (0, 0)

    model = build()
    shares = {name: weights[name] * peers.log(name)[0]["peer/samples"] for name in data}
    total = sum(share * cross_entropy(model, data[name].tensors) for name, share in shares.items())
    (total / sum(shares.values())).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
    after = surefoot.load_weights(tmp_path / "a", 1)
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(after[key], parameter.detach() - parameter.grad)

    drifts = dict(logged(tmp_path / "a", "swarm/drift"))
    assert drifts[2] > 0.01
    assert max(drifts[1], drifts[5]) < 1e-6
    ends = [surefoot.load_weights(tmp_path / name) for name in data]
    torch.testing.assert_close(*ends)
    assert ends[0]["seen"] == 4


def test_a_batch_loss_sees_a_whole_batch(peers, tmp_path):
    def spread(logits):
        assert len(logits) == 12
        return logits.var(0).sum()

    def fit(name, **options):
        loss = surefoot.BatchLoss(lambda model, batch: model(batch[0]), spread)
        job = trainer(tmp_path / name, loss, plain, batch_size=12, micro_batch_size=5, **options)
        job.fit(samples(12, 0), steps=3)

    assert peers.fork(fit, "swarm", strategy="swarm").wait() == 0
    fit("single")
    assert dict(logged(tmp_path / "swarm")) == pytest.approx(
        dict(logged(tmp_path / "single")), 1e-3
    )


def test_a_joiner_with_another_peers_stream_is_stopped(peers, tmp_path):
    def fit(name, seed, steps, **swarm):
        strategy = {"name": "swarm", "min_peers": 2, "matchmaking": 1, **swarm}
        stream = iter(samples(10**5, seed))
        job = trainer(tmp_path / name, cross_entropy, plain, batch_size=4, strategy=strategy)
        job.fit(stream, steps=steps)

    def twin():
        with pytest.raises(surefoot.SurefootError, match="reads the same stream"):
            fit("twin", 0, 10**4, peers=address)

    peers.fork(fit, "a", 0, 10**4)
    address = peers.address("a")
    assert peers.fork(twin).wait() == 0
    peers.fork(fit, "b", 1, 10**4, peers=address)
    peers.until(lambda: len(peers.log("b")) > 5)
