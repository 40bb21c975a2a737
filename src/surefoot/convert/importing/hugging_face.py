"""Hugging Face folders: a model's weights, and what its Trainer saves beside them."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.convert import pretrained
from surefoot.convert.importing import keys, layouts
from surefoot.convert.importing.contents import Old, whole_number
from surefoot.convert.importing.files import read_file, read_json, read_shards
from surefoot.errors import SurefootError, installed

log = logging.getLogger("surefoot")

WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)


def read(path: Path, *, training: bool) -> Old:
    """`path` is the file of weights, or their index."""
    folder = path.parent
    content = read_shards(path) if path.suffix == ".json" else read_file(path)
    old = layouts.interpret(content, path)
    # An index is sorted by key, so shards are no more in the model's order than safetensors is.
    old.layout, old.ordered = "Hugging Face weights", path.suffix == ".bin"
    if (folder / "config.json").is_file():
        _use_model_keys(old, folder / "config.json")
    if not (training and (folder / "trainer_state.json").is_file()):
        return old
    old.layout, old.groupings = "a Hugging Face Trainer checkpoint", ("transformers",)
    state = read_json(folder / "trainer_state.json")
    old.step, old.epoch = whole_number(state.get("global_step")), whole_number(state.get("epoch"))
    for name, into in (("optimizer.pt", old.optimizers), ("scheduler.pt", old.schedulers)):
        if (folder / name).exists():
            into[""] = read_file(folder / name)
    if any(folder.glob("rng_state*.pth")):
        old.left.append("random state: every step is seeded from the run's seed and its number")
    old.left.append("the Trainer's arguments, callbacks, best score and log")
    return old


def _use_model_keys(old: Old, config: Path) -> None:
    """transformers renames and splits some weights as it saves, and drops tied ones. Undo that."""
    settings = read_json(config)
    match settings:
        case {"architectures": [str(name), *_]} if not _is_quantized(settings):
            pass
        case _:
            return
    if not installed("transformers"):
        old.notes.append("transformers is not installed, so the keys stay as the file has them.")
        return
    with pretrained.quiet(), pretrained.offline():
        try:
            skeleton = pretrained.skeleton(name, settings)
        except SurefootError as error:
            log.warning("%s The keys stay as the file has them.", error)
            return
        if skeleton is None:
            return
        live = skeleton.state_dict(keep_vars=True)
        bare = keys.unwrapped(old.weights)
        weights = {bare[key]: value for key, value in old.weights.items()}
        if weights.keys() - live.keys():
            weights = _converted(skeleton, weights, config)
    ties = keys.with_ties({k: k for k in weights}, {k: id(value) for k, value in live.items()})
    old.weights = {key: weights[ties[key]] for key in (*live, *weights) if key in ties}
    old.ordered = True


def _is_quantized(config: dict[str, Any]) -> bool:
    """In whole or in part. Loading it would set up a quantizer, which may fetch kernels."""
    parts = (value for value in config.values() if isinstance(value, dict))
    return config.get("quantization_config") is not None or any(map(_is_quantized, parts))


def _converted(skeleton: Any, weights: dict[str, Tensor], config: Path) -> dict[str, Tensor]:
    # One type that holds all of the file's exactly.
    types = {value.dtype for value in weights.values() if value.is_floating_point()}
    dtype = types.pop() if len(types) == 1 else torch.float32
    try:
        with torch.random.fork_rng(devices=[]):  # it initialises the weights that are missing
            model, report = type(skeleton).from_pretrained(
                None,
                config=skeleton.config,
                state_dict=dict(weights),
                dtype=dtype,
                output_loading_info=True,
            )
    except (RuntimeError, ValueError) as error:
        raise SurefootError(
            f"The weights beside {config} do not fit it: {str(error).splitlines()[0]}"
        ) from error
    found = {k: v for k, v in model.state_dict().items() if k not in report["missing_keys"]}
    return found | {key: weights[key] for key in report["unexpected_keys"] if key in weights}
