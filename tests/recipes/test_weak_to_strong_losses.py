"""The three losses on examples worked by hand, and the settings that feed them."""

from math import log
from types import SimpleNamespace

import pytest
import torch

from surefoot.recipes.weak_to_strong.losses import Objective, confidence_weight
from surefoot.recipes.weak_to_strong.results import gap_recovered
from surefoot.recipes.weak_to_strong.settings import Confidence, Settings

P = [[0.9, 0.1], [0.6, 0.4], [0.8, 0.2], [0.3, 0.7]]
Y = [[0.5, 0.5], [0.2, 0.8], [0.6, 0.4], [0.1, 0.9]]


def loss_of(name, logits, labels, progress=1.0, training=True):
    info = SimpleNamespace(progress=progress, training=training)
    return Objective(name, Confidence())(logits, torch.tensor(labels), info)


# For confidence: mean(y1) = 0.65, and that quantile of (0.3, 0.6, 0.8, 0.9) is 0.79. So rows
# 0 and 2 harden to class 0. Row 1 hardens to class 1 although the model leans to class 0.
@pytest.mark.parametrize(
    ("name", "progress", "first_column"),
    [
        ("cross-entropy", 1.0, [0.5, 0.2, 0.6, 0.1]),
        ("product", 1.0, [0.45 / 0.50, 0.12 / 0.44, 0.48 / 0.56, 0.03 / 0.66]),
        ("confidence", 1.0, [0.75, 0.1, 0.8, 0.05]),
        ("confidence", 0.05, [0.625, 0.15, 0.7, 0.075]),
        ("confidence", 0.0, [0.5, 0.2, 0.6, 0.1]),
    ],
)
def test_value_and_gradient(name, progress, first_column):
    target = [[t, 1 - t] for t in first_column]
    logits = torch.tensor(P).log().requires_grad_()
    loss = loss_of(name, logits, Y, progress).value
    expected = -sum(target[i][j] * log(P[i][j]) for i in range(4) for j in range(2)) / 4
    assert loss.item() == pytest.approx(expected)
    loss.backward()
    # This is the gradient only if none flows through the target.
    torch.testing.assert_close(logits.grad, (torch.tensor(P) - torch.tensor(target)) / 4)


def test_a_prediction_at_the_threshold_hardens_to_class_0():
    target = Objective("confidence", Confidence()).target(torch.zeros(1, 2), torch.eye(2)[1:], 1)
    assert target.tolist() == [[0.5, 0.5]]


def test_the_product_of_two_opposed_certainties_is_finite():
    assert loss_of("product", torch.tensor([[200.0, 0.0]]), [[0.0, 1.0]]).value == 200


def test_validation_is_plain_cross_entropy():
    logits = torch.tensor(P).log()
    plain = loss_of("cross-entropy", logits, Y).value
    assert loss_of("confidence", logits, Y, training=False).value == plain


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0.25, 0.5, 0.5]),
        ({"ramp": "original"}, [0, 0.025, 0.05, 0.5]),
        ({"warmup": 0}, [0.5, 0.5, 0.5, 0.5]),
    ],
)
def test_the_ramp(settings, expected):
    weights = [confidence_weight(at, Confidence(**settings)) for at in (0, 0.05, 0.1, 0.11)]
    assert weights == pytest.approx(expected)


def test_the_gap():
    assert gap_recovered(0.6, 0.7, 0.85) == pytest.approx(0.4)
    assert gap_recovered(0.6, 0.5, 0.8) == pytest.approx(-0.5)
    assert gap_recovered(0.6, 0.7, 0.6) is None


def test_presets_give_way_to_common_settings_and_those_to_a_models_own():
    def strong(model, own=None, **common):
        return Settings(strong={"model": model, **(own or {})}, **common).resolved("strong")

    rates = [strong(f"gpt2{size}").lr for size in ("", "-medium", "-large", "-xl")]
    assert rates == [5e-5, 5e-5, 1e-5, 1e-5]
    xl = strong("openai-community/gpt2-xl")
    assert (xl.strategy["name"], xl.activation_checkpointing, xl.eval_batch_size) == ("fsdp", 1, 2)
    assert strong("gpt2-xl", lr=0.1).lr == 0.1
    assert strong("gpt2-xl", {"lr": 0.2}, lr=0.1).lr == 0.2
    assert not strong("gpt2-xl", activation_checkpointing=False).activation_checkpointing
    assert strong("gpt2-xl", linear_probe=True).lr == 3e-3
