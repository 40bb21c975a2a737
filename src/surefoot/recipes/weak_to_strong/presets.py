"""What is known to suit particular models. Every setting that the user gives comes first."""

from typing import Any

DEFAULTS: dict[str, Any] = {
    "lr": 5e-5,
    "optimizer": {"name": "Adam"},
    "eval_batch_size": 32,
    "activation_checkpointing": False,
    "strategy": {"name": "auto"},
    "load": {},
}
PROBE_LR = 3e-3

_PRESETS: dict[str, dict[str, Any]] = {
    "openai-community/gpt2": {"lr": 5e-5},
    "openai-community/gpt2-medium": {"lr": 5e-5},
    "openai-community/gpt2-large": {"lr": 1e-5},
    # With Adam's state its 1.6 billion weights take 25 GB, so processes share them.
    "openai-community/gpt2-xl": {
        "lr": 1e-5,
        "eval_batch_size": 2,
        "activation_checkpointing": True,
        "strategy": {"name": "fsdp"},
    },
    "google/bert_uncased_L-2_H-128_A-2": {"lr": 3e-4},
}


def full_name(model: str) -> str:
    """The GPT-2 family goes by its short names too."""
    full = f"openai-community/{model}"
    return full if full in _PRESETS else model


def preset(model: str, *, linear_probe: bool) -> dict[str, Any]:
    values = DEFAULTS | _PRESETS.get(full_name(model), {})
    return values | {"lr": PROBE_LR} if linear_probe else values
