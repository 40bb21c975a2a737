"""Checkpoints that PEFT wrote, as the weights of a plain model."""

import json
import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

_WRAPPING = re.compile(r"^(model\.)?base_model\.model\.|base_layer\.|modules_to_save\.\w+\.")
_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.default)?\.weight")
_UNSUPPORTED = ("use_dora", "alpha_pattern", "lora_bias")


def without_wrapping(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the levels that PEFT adds, and the untrained copy that it keeps of a head."""
    if not has_adapters(weights):
        return weights
    # An older PEFT has the untrained copy under the plain name, so the trained one goes last.
    ordered = sorted(weights, key=lambda key: "modules_to_save." in key)
    return {_WRAPPING.sub("", k): weights[k] for k in ordered if "original_module." not in k}


def has_adapters(weights: dict[str, Tensor]) -> bool:
    return any(".lora_" in key for key in weights)


def added_in(
    weights: dict[str, Tensor], model: nn.Module, path: str, alpha: float | None
) -> dict[str, Tensor]:
    """`weights` with each LoRA update added to its layer, or to the `model`'s if they lack it.

    Raises ValueError with the reason if that cannot be done.
    """
    if not has_adapters(weights):
        return weights
    config = _config(Path(path))
    if (alpha := config.get("lora_alpha", alpha)) is None:
        raise ValueError("the file does not hold their scale, so give lora.rank and lora.alpha")
    factors: dict[str, dict[str, Tensor]] = {}
    for key in filter(lambda key: ".lora_" in key, weights):
        if not (match := _FACTOR.fullmatch(key)) or any(map(config.get, _UNSUPPORTED)):
            raise ValueError(f"only plain LoRA on linear layers is read, and it has {key}")
        factors.setdefault(match[1], {})[match[2]] = weights[key].float()

    merged = {key: weight for key, weight in weights.items() if ".lora_" not in key}
    layers = dict(model.named_modules())
    for name, pair in factors.items():
        # Either may have a level that the other lacks, such as the backbone's name.
        own = [m for at, m in layers.items() if at and _ends_alike(at, name) and _is_linear(m)]
        if len(own) != 1 or pair.keys() != {"A", "B"}:
            raise ValueError(f"the model has no linear layer {name}")
        rank = len(pair["A"])
        update = (
            pair["B"] @ pair["A"] * alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        )
        update = update if isinstance(own[0], nn.Linear) else update.T
        base = merged.get(f"{name}.weight", own[0].get_parameter("weight").detach())
        if base.shape != update.shape:
            raise ValueError(f"{name} has another size in this model")
        merged[f"{name}.weight"] = base.float().cpu() + update
    return merged


def _is_linear(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer with its weight transposed."""
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def _ends_alike(first: str, second: str) -> bool:
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def _config(path: Path) -> dict[str, Any]:
    """A lone state dict has none, whatever lies beside it."""
    file = (path if path.is_dir() else path.parent) / "adapter_config.json"
    is_adapter = path.is_dir() or path.name.startswith("adapter_model")
    return dict(json.loads(file.read_bytes())) if is_adapter and file.is_file() else {}
