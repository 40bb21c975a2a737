"""What import and export need from transformers, which stays an optional package."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn

from surefoot.convert.configs import without_code
from surefoot.errors import SurefootError, need
from surefoot.state.modules import bare_key
from surefoot.state.state import Entry

log = logging.getLogger("surefoot")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    noise = need("transformers", "lm").utils.logging
    verbosity, bars = noise.get_verbosity(), noise.is_progress_bar_enabled()
    noise.set_verbosity_error()
    noise.disable_progress_bar()
    try:
        yield
    finally:
        noise.set_verbosity(verbosity)
        if bars:
            noise.enable_progress_bar()


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Any part of a config may name a repository, as `backbone` does, to be looked up."""
    # The environment variable is read only once, when the package is imported.
    constants = need("huggingface_hub.constants", "lm")
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def skeleton(name: str, config: Mapping[str, Any]) -> Any:
    """A model with no memory behind its weights, or None if transformers has no such class."""
    transformers = need("transformers", "lm")
    try:
        kind = getattr(transformers, name, None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            return None
        model: Any = kind
        with torch.device("meta"):
            return model(model.config_class.from_dict(without_code(config)))
    except ConnectionError as error:
        raise SurefootError(
            f"transformers cannot build the {name} without the hub, which surefoot does not ask."
        ) from error
    except Exception as error:  # a config is checked by each model's own code
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise SurefootError(f"transformers cannot build the {name}: {cause}.") from error


def describe(model: Any) -> dict[str, Any] | None:
    """The one transformers or PEFT model that `model` is or holds. Neither package is imported."""
    if isinstance(model, Entry):
        model = model.wraps
    found: dict[str, Any] = {}
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        # By class: wrappers pass attribute look-ups on to what they wrap.
        if hasattr(type(module), "save_pretrained") and not _borrows_config(module):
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


def _borrows_config(module: nn.Module) -> bool:
    """A SentenceTransformer has its encoder's config, which does not describe its own keys."""
    libraries = ("transformers.", "peft.")
    is_theirs = any(kind.__module__.startswith(libraries) for kind in type(module).__mro__)
    return not is_theirs and hasattr(getattr(module, "config", None), "to_json_string")


def _described(prefix: str, module: Any) -> dict[str, Any] | None:
    adapters = getattr(module, "peft_config", None)
    if isinstance(adapters, dict) and adapters:
        configs = {name: _text(config.to_dict()) for name, config in adapters.items()}
        # transformers can hold adapters itself, and saves them under PEFT's own prefix.
        inside = "" if hasattr(type(module), "get_base_model") else "base_model.model."
        trained = (bare_key(module, k) for k, p in module.named_parameters() if p.requires_grad)
        others = [key for key in trained if not adapters.keys() & key.split(".")]
        described = {"prefix": prefix, "adapters": configs, "adapter_prefix": inside}
        return described | ({"also_trained": others} if others else {})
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
