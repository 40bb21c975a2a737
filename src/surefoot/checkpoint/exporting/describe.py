"""What export needs to know of a Hugging Face model, noted in run.json while the model is live."""

import json
import logging
from enum import Enum
from typing import Any

from torch import nn

from surefoot.checkpoint.modules import bare_key
from surefoot.checkpoint.state import Entry

log = logging.getLogger("surefoot")


def describe(model: Any) -> dict[str, Any] | None:
    """The one transformers or PEFT model that `model` is or holds. Neither package is imported."""
    if isinstance(model, Entry):
        model = model.wraps
    found: dict[str, Any] = {}
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        # By class: wrappers pass attribute look-ups on to what they wrap.
        if hasattr(type(module), "save_pretrained"):
            prefix = bare_key(model, f"{path}.weight").removesuffix("weight").lstrip(".")
            if not any(prefix.startswith(outer) for outer in found):
                found[prefix] = module
    if len(found) != 1:
        return None
    [(prefix, module)] = found.items()
    try:
        return _described(prefix, module)
    except (TypeError, ValueError) as error:  # no reason to stop training
        log.warning(
            "The model's config is not JSON, so export can write its weights only: %s", error
        )
        return None


def _described(prefix: str, module: Any) -> dict[str, Any] | None:
    adapters = getattr(module, "peft_config", None)
    if isinstance(adapters, dict) and adapters:
        configs = {name: _text(config.to_dict()) for name, config in adapters.items()}
        # transformers can hold adapters itself, and saves them under PEFT's own prefix.
        inside = "" if hasattr(type(module), "get_base_model") else "base_model.model."
        return {"prefix": prefix, "adapters": configs, "adapter_prefix": inside}
    config = getattr(module, "config", None)
    if not hasattr(config, "to_json_string"):
        return None
    # FSDP swaps in a subclass of its own.
    kind = next(k for k in type(module).__mro__ if not k.__module__.startswith(("torch.", "abc")))
    library = [k.__name__ for k in kind.__mro__ if k.__module__.startswith("transformers.models.")]
    generation = getattr(module, "generation_config", None)
    # As text: a config may hold infinities, which run.json's strict JSON cannot.
    return {
        "prefix": prefix,
        "class": next((n for n in library if not n.endswith("PreTrainedModel")), kind.__name__),
        "config": _text(json.loads(config.to_json_string())),  # type: ignore[union-attr]
        "generation": generation and _text(json.loads(generation.to_json_string())),
    }


def _text(config: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(value)
        return value.value if isinstance(value, Enum) else str(value)

    return json.dumps(config, default=plain, sort_keys=True)
