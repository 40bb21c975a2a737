"""What import and export need from transformers, which stays an optional package."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from surefoot.errors import SurefootError, need

_NAMES_CODE = ("attn_implementation", "experts_implementation", "auto_map", "kernel_config")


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


def without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config can name a kernel or a model class, which transformers would fetch and run."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(word in key for word in _NAMES_CODE)
    }
