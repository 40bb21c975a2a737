"""The short cuts past torch's Python give its bits, and give way to whatever could tell."""

import functools

import pytest
import torch
from support.training import Augmented, cross_entropy, logged, seeded, trainer
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from surefoot.checkpoint.tensors import KNOWN_TORCH
from surefoot.strategies import direct

BATCH = torch.randn(8, 6, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 2


def stepped(kind, backward, step):
    model = seeded()
    optimizer = kind(model.parameters(), lr=0.1)
    for _ in range(3):
        backward(cross_entropy(model, BATCH))
        step(optimizer)
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adafactor"])
def test_the_bits_are_those_of_torchs_own_calls(name):
    kind = getattr(torch.optim, name)
    theirs = stepped(kind, torch.Tensor.backward, lambda optimizer: optimizer.step())
    torch.testing.assert_close(stepped(kind, direct.backward, direct.step), theirs, rtol=0, atol=0)


@pytest.mark.skipif(not KNOWN_TORCH, reason="the short cuts are off with this torch")
def test_the_short_cuts_are_taken(monkeypatch):
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(()))], lr=0.5)
    monkeypatch.delattr(torch.autograd, "_make_grads")
    monkeypatch.delattr(torch.autograd.profiler, "record_function")
    direct.backward(weight * 4)
    direct.step(optimizer)
    assert weight == -1


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.SGD.register_step_pre_hook,
        torch.optim.SGD.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_hooks_run(register):
    optimizer, calls = torch.optim.SGD(seeded().parameters()), []
    with register(optimizer, lambda *_: calls.append(1)):
        direct.step(optimizer)
    assert calls == [1]


def counting(function, calls):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        calls.append(1)
        return function(*arguments, **keywords)

    return wrapper


@pytest.mark.parametrize("owner", ["instance", "class", "Tensor", "autograd"])
def test_patched_methods_run(monkeypatch, owner):
    optimizer, calls = torch.optim.SGD([weight := nn.Parameter(torch.ones(()))]), []
    target, name = {
        "instance": (optimizer, "step"),
        "class": (torch.optim.SGD, "step"),
        "Tensor": (torch.Tensor, "backward"),
        "autograd": (torch.autograd, "backward"),
    }[owner]
    monkeypatch.setattr(target, name, counting(getattr(target, name), calls))
    direct.backward(weight * 2)
    direct.step(optimizer)
    assert calls == [1]


def test_a_function_mode_sees_the_backward_pass():
    seen = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    loss = torch.ones((), requires_grad=True) * 2
    with Noting():
        direct.backward(loss)
    assert torch.Tensor.backward in seen


def test_a_profiler_sees_the_optimizers_step():
    optimizer = torch.optim.SGD(seeded().parameters())
    with torch.autograd.profiler.profile() as profile:
        direct.step(optimizer)
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


def test_a_complex_loss_is_refused_as_torch_refuses_it():
    with pytest.raises(RuntimeError, match="real scalar"):
        direct.backward(torch.ones((), requires_grad=True) * 1j)


@pytest.mark.parametrize("norm_type", [2, 1, "inf"])
def test_a_small_models_norm_is_the_one_that_clipping_takes(tmp_path, norm_type):
    for name, clip_norm in (("joined", None), ("by tensor", 1e9)):
        fitting = trainer(tmp_path / name, clip_norm=clip_norm, clip_norm_type=norm_type)
        fitting.fit(Augmented(), steps=4)
    ours, theirs = (dict(logged(tmp_path / name, "grad_norm")) for name in ("joined", "by tensor"))
    assert len(ours) == 4 and ours == pytest.approx(theirs, rel=1e-6)
