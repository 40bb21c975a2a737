"""Precision and activation checkpointing on a GPU, against plain PyTorch on the same one."""

from types import SimpleNamespace

import pytest
import torch
from support.gpus import WaitsByStep
from support.training import At, Augmented, Crash, events, logged, outcome, seeded, trainer
from torch import nn
from torch.nn.utils import parameters_to_vector

import surefoot
from surefoot.folder.folder import RunFolder

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CALLS = {
    "by position": lambda block, x: block(x),
    "by keyword": lambda block, x: block(hidden=x),
    "in an object": lambda block, x: block(None, SimpleNamespace(hidden=x)),
    "with torch's own keywords": lambda block, x: block(x, debug=True, forward=1, block=2),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Linear(6, 6))

    def forward(self, hidden, packed=None, **_):
        return self.layers(packed.hidden if packed else hidden)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("call", CALLS)
def test_recomputed_blocks_draw_the_same_dropout(tmp_path, device, call, precision):
    def train(checkpointing):
        model, passes = seeded(lambda: nn.ModuleList([Block(), Block()])), []
        model[0].layers.register_forward_pre_hook(lambda *_: passes.append(None))

        def loss_fn(model, batch):
            x = batch[0]
            for block in model:
                x = CALLS[call](block, x)
            return x.float().square().mean()

        options = {"activation_checkpointing": checkpointing, "precision": precision}
        options |= {"device": device, "deterministic": True}
        trainer(tmp_path / str(checkpointing), loss_fn, model, **options).fit(Augmented(), steps=2)
        assert len(passes) == (4 if checkpointing else 2)
        return parameters_to_vector(model.parameters())

    assert torch.equal(train(True), train(False))


@pytest.mark.parametrize("precision", TYPES)
def test_mixed_precision_equals_autocast_and_a_grad_scaler(tmp_path, device, precision):
    def build():
        return seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)))

    def loss_fn(model, x):
        y = model(x)
        assert y.dtype == TYPES[precision]
        return y.float().square().mean()

    x, ours, plain = Augmented(8).x[:1], build(), build().to(device)
    options = {"optimizer": {"name": "SGD", "lr": 0.1}, "batch_size": 1, "precision": precision}
    trainer(tmp_path, loss_fn, ours, device=device, **options).fit(x, steps=8)

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")
    for _ in range(8):
        with torch.autocast("cuda", TYPES[precision]):
            loss = loss_fn(plain, x.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert logged(tmp_path)[-1][1] < logged(tmp_path)[0][1] / 2
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("precision", TYPES)
def test_mixed_precision_resumes_to_the_same_bits(tmp_path, device, precision):
    def train(name, *callbacks):
        options = {"device": device, "deterministic": True, "save_every": 2, "precision": precision}
        trainer(tmp_path / name, callbacks=callbacks, **options).fit(Augmented(), steps=6)

    train("straight")
    with pytest.raises(Crash):
        train("resumed", At(4))
    train("resumed")
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "straight")


def test_a_run_goes_from_a_gpu_to_the_cpu_and_back(tmp_path, device):
    for steps, place in enumerate([device, torch.device("cpu"), device], start=1):
        fitting = trainer(tmp_path, device=place)
        fitting.fit(Augmented(), steps=2 * steps)
        weights = fitting.model.state_dict()
        assert {value.device for value in weights.values()} == {place}
        torch.testing.assert_close(surefoot.load_weights(tmp_path), weights, check_device=False)
    assert [event["level"] for event in events(tmp_path, "resume")] == [2, 2]


def test_a_frozen_base_adds_one_wait_to_a_save_however_many_tensors_it_has(tmp_path, device, waits):
    def model():
        base = [nn.Linear(6, 6).requires_grad_(False) for _ in range(5)]
        return nn.Sequential(*base, nn.Linear(6, 2))

    counter = WaitsByStep(waits)
    options = {"device": device, "save_every": 3, "callbacks": [counter]}
    trainer(tmp_path, model=model, **options).fit(Augmented(), steps=9)
    assert "frozen-00000.safetensors" in RunFolder(tmp_path).manifest(6).files
    counts = [len(counter.steps[step]) for step in range(2, 10)]
    # The step after a save waits once more, for its record.
    assert counts == [2, 1, 2, 2, 1, 2, 2, 1], counter.steps
