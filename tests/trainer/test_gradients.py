"""The Trainer against plain PyTorch: the same bits in one piece, the same gradient in many."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.training import Augmented, logged, noisy_model, outcome, seeded, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import surefoot
from surefoot import BatchLoss, Loss, SurefootError

SGD = {"name": "SGD", "lr": 1.0}


def tokens(rows=12, seed=0):
    """Rows with uneven numbers of real tokens; some have none."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(9, (rows, 7), generator=generator)
    lengths = torch.randint(8, (rows, 1), generator=generator)
    lengths[0], lengths[1:3] = 7, 0
    return TensorDataset(x, torch.where(torch.arange(7) < lengths, x.roll(1, 1), -100))


def language_model():
    return nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 9))


def token_loss(model, batch):
    logits, y = model(batch[0]).flatten(0, 1), batch[1].flatten()
    real = y >= 0
    # Divided by hand, so that a micro-batch with no tokens has a NaN gradient too.
    loss = F.cross_entropy(logits, y, reduction="sum") / real.sum()
    accuracy = (logits.argmax(1) == y)[real].float().mean()
    return Loss(loss, weight=real.sum(), stats={"accuracy": accuracy, "unused": None})


def assert_took_one_step_of(gradient_of, before, after):
    gradient_of(before).backward()
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        torch.testing.assert_close(old - new, old.grad, rtol=0, atol=1e-6)


@pytest.mark.parametrize("clip", [None, (0.3, 2.0), (0.05, float("inf")), (1.0, 1.0)])
def test_one_micro_batch_gives_a_plain_loops_bits(tmp_path, clip):
    def optimizer_of(parameters):
        return torch.optim.AdamW(parameters, lr=0.02)

    def scheduler_of(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)

    data = TensorDataset(*(column[3:] for column in tokens(26).tensors))
    plain, losses = seeded(language_model), []
    optimizer = optimizer_of(plain.parameters())
    scheduler = scheduler_of(optimizer)
    for batch in (batch for _ in range(3) for batch in DataLoader(data, 5)):
        loss = token_loss(plain, batch).value
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(plain.parameters(), *clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    options = dict(zip(("clip_norm", "clip_norm_type"), clip or (), strict=False))
    model = seeded(language_model)
    trainer(
        tmp_path,
        token_loss,
        model,
        optimizer=optimizer_of,
        scheduler=scheduler_of,
        batch_size=5,
        **options,
    ).fit(data, epochs=3, shuffle=False)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert [loss for _, loss in logged(tmp_path)] == losses


@settings(max_examples=20)
@given(micro=st.integers(1, 13), seed=st.integers(0, 99))
def test_any_split_gives_the_whole_batchs_gradient(tmp_path_factory, micro, seed):
    data, before = tokens(seed=seed), seeded(language_model)
    after = copy.deepcopy(before)
    options = dict(optimizer=SGD, batch_size=12, micro_batch_size=micro)
    job = trainer(tmp_path_factory.mktemp("run"), token_loss, after, **options)
    result = job.fit(data, steps=1, shuffle=False)
    whole = token_loss(before, data.tensors)
    assert_took_one_step_of(lambda _: whole.value, before, after)
    assert result.metrics["loss"] == pytest.approx(whole.value.item(), abs=1e-6)
    assert result.metrics["accuracy"] == pytest.approx(whole.stats["accuracy"].item(), abs=1e-6)
    assert "unused" not in result.metrics


def test_a_batch_with_no_weight_changes_nothing(tmp_path):
    data, model = tokens(), seeded(language_model)
    before = copy.deepcopy(model.state_dict())
    empty = TensorDataset(*(column[1:3] for column in data.tensors))
    with pytest.raises(SurefootError, match="No step up to 12 had any weight"):
        trainer(tmp_path, token_loss, model).fit(empty, steps=12)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_funasr_style_result_is_a_weighted_loss(tmp_path):
    def as_tuple(model, batch):
        loss = token_loss(model, batch)
        return loss.value[None], {"loss": loss.value, **loss.stats}, loss.weight[None]

    for name, loss_fn in (("a", token_loss), ("b", as_tuple)):
        trainer(tmp_path / name, loss_fn, language_model, micro_batch_size=3).fit(tokens(), steps=3)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def contrast(embeddings, labels):
    similar = (labels[:, None] == labels).float()
    return F.cross_entropy(embeddings @ embeddings.T, similar / similar.sum(1, keepdim=True))


def embed(model, batch):
    return model(batch[0]), batch[1]


@pytest.mark.parametrize("micro", [1, 3, 5, 11])
def test_a_batch_loss_gives_the_whole_batchs_gradient(tmp_path, micro):
    data = TensorDataset(torch.randn(11, 4), torch.arange(11) % 3)
    before = seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
    after = copy.deepcopy(before)
    options = dict(optimizer=SGD, batch_size=11, micro_batch_size=micro)
    job = trainer(tmp_path, BatchLoss(embed, contrast), after, **options)
    job.fit(data, steps=1)
    assert_took_one_step_of(lambda model: contrast(*embed(model, data.tensors)), before, after)
    expected = contrast(*embed(after, data.tensors)).item()
    assert job.evaluate(data)["loss"] == pytest.approx(expected, abs=1e-6)


def test_a_batch_loss_replays_dropout_and_moves_batch_statistics_once(tmp_path):
    weights = []
    for name, loss_fn in (
        ("plain", lambda model, batch: F.cross_entropy(*embed(model, batch))),
        ("cached", BatchLoss(embed, F.cross_entropy)),
    ):
        job = trainer(tmp_path / name, loss_fn, optimizer={**SGD, "lr": 0.1}, micro_batch_size=4)
        job.fit(Augmented(), steps=4)
        weights.append(job.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def peak_saved_bytes(work):
    """The most memory that autograd holds for backward passes at any one time."""
    live = peak = 0

    class Held:
        def __init__(self, tensor):
            nonlocal live, peak
            self.tensor, live = tensor.detach(), live + tensor.nbytes
            peak = max(peak, live)
            weakref.finalize(self, release, tensor.nbytes)

    def release(size):
        nonlocal live
        live -= size

    with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
        work()
    return peak


def test_a_batch_loss_holds_one_micro_batchs_graph_at_a_time(tmp_path):
    def peak(size, micro):
        def wide():
            return nn.Sequential(nn.Linear(2, 4096), nn.Tanh(), nn.Linear(4096, 2))

        data = TensorDataset(torch.ones(size, 2), torch.arange(size) % 2)
        options = dict(batch_size=size, micro_batch_size=micro)
        job = trainer(
            tmp_path / f"{size}-{micro}", BatchLoss(embed, F.cross_entropy), wide, **options
        )
        return peak_saved_bytes(lambda: job.fit(data, steps=1))

    assert peak(256, 8) - peak(16, 8) <= 256 * 4 * 8
    assert peak(256, 256) > 20 * peak(256, 8)


def blocks():
    def block():
        return nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 6))

    return nn.Sequential(block(), block(), nn.Linear(6, 2))


def test_activation_checkpointing_saves_memory_and_changes_no_bit(tmp_path):
    peaks = []
    for on in (False, True):
        job = trainer(tmp_path / str(on), model=blocks, activation_checkpointing=on)
        peaks.append(peak_saved_bytes(lambda: job.fit(Augmented(), steps=4)))  # noqa: B023
    assert outcome(tmp_path / "True") == outcome(tmp_path / "False")
    assert peaks[1] < peaks[0] / 4
    assert "forward" not in vars(job.model[0])


def test_compile_sees_the_model_and_keeps_its_keys(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    trainer(tmp_path / "a").fit(Augmented(16), steps=2)
    trainer(tmp_path / "b", compile={"backend": backend}).fit(Augmented(16), steps=2)
    assert graphs
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")


def test_bf16_computes_in_bf16_and_keeps_fp32_weights(tmp_path):
    seen = set()

    def loss_fn(model, batch):
        seen.add((logits := model(batch[0])).dtype)
        return F.cross_entropy(logits, batch[1])

    trainer(tmp_path, loss_fn, precision="bf16").fit(Augmented(), Augmented(8), steps=2)
    assert seen == {torch.bfloat16}
    assert surefoot.load_weights(tmp_path)["0.weight"].dtype == torch.float32


def test_dropout_off_reaches_attention_and_spares_batch_norm(tmp_path):
    def build():
        layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.5, batch_first=True)
        return nn.ModuleDict(
            {"layer": layer, "rnn": nn.GRU(6, 6, 2, dropout=0.5), "mlp": noisy_model()}
        )

    def loss_fn(model, batch):
        first, second = (model.mlp(model.rnn(model.layer(batch[0]))[0]) for _ in range(2))
        return Loss(first.mean(), stats={"repeats": torch.equal(first, second)})

    for dropout in (True, False):
        job = trainer(tmp_path / str(dropout), loss_fn, build, dropout=dropout)
        assert job.fit(Augmented(), steps=1).metrics["repeats"] == (not dropout)
        assert job.model.mlp[1].num_batches_tracked == 2
        assert job.model.rnn.dropout == 0.5


def test_frozen_parameters_stay_as_they_are(tmp_path):
    model = seeded()
    model[0].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    trainer(tmp_path, model=model).fit(Augmented(), steps=3)
    assert torch.equal(model[0].weight, before["0.weight"])
    assert not torch.equal(model[4].weight, before["4.weight"])


@pytest.mark.parametrize("norm_type", [2, 1, "inf"])
def test_the_logged_norm_is_the_same_with_and_without_clipping(tmp_path, norm_type):
    for name, clip_norm in (("free", None), ("clipped", 1e9)):
        fitting = trainer(tmp_path / name, clip_norm=clip_norm, clip_norm_type=norm_type)
        fitting.fit(Augmented(), steps=4)
    free, clipped = (logged(tmp_path / name, "grad_norm") for name in ("free", "clipped"))
    assert len(free) == 4 and free == clipped
