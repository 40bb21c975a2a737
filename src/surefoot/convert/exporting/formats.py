"""Writing weights as safetensors, as a torch file, or as a folder for transformers or PEFT."""

import json
import math
import mmap
import re
import tempfile
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from surefoot.convert import pretrained
from surefoot.errors import SurefootError
from surefoot.state.tensors import DTYPE_NAMES, Stored, raw

Weights = Mapping[str, Tensor]

OTHER_WEIGHTS = "other_weights.safetensors"
INFO = "info.json"
K = TypeVar("K")

_ALIGNMENT = 64
_BUFFER_BYTES = 1 << 20


def write_safetensors(path: Path, weights: Weights, info: Mapping[str, Any]) -> None:
    # The format has no ties. With a copy under each name, the file still loads strictly.
    first = {tensor.data_ptr(): key for key, tensor in weights.items()}
    own = {key: t if first[t.data_ptr()] == key else t.clone() for key, t in weights.items()}
    safetensors.torch.save_file(own, path, _metadata(info))


def stream_safetensors(path: Path, tensors: Mapping[str, Stored], info: Mapping[str, Any]) -> bool:
    """Copy saved tensors as they are, through one small buffer.

    Returns whether every byte had a checksum, and matched it.
    """
    # Wide types first keep every tensor aligned, for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": _metadata(info)}
    offset = 0
    for key, each in ordered:
        end = offset + math.prod(each.shape) * each.dtype.itemsize
        dtype = DTYPE_NAMES[each.dtype]
        header[key], offset = (
            {"dtype": dtype, "shape": each.shape, "data_offsets": (offset, end)},
            end,
        )
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu")
    sound = True
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, each in ordered:
            assert each.fill is not None
            room, count = buffer.view(each.dtype), math.prod(each.shape)
            cuts = sorted({0, count, *(end for piece in each.checksums for end in piece)})
            for first, last in pairwise(cuts):
                digest = xxhash.xxh3_128()
                for start in range(first, last, len(room)):
                    each.fill(start, part := room[: last - start])
                    digest.update(data := raw(part))
                    file.write(data)
                sound &= digest.hexdigest() == each.checksums.get((first, last))
    return sound


def _metadata(info: Mapping[str, Any]) -> dict[str, str]:
    text = {key: v if isinstance(v, str) else json.dumps(v) for key, v in info.items()}
    return {"format": "pt", **text}


def write_torch(path: Path, weights: Weights, info: Mapping[str, Any]) -> None:
    if "model" in info:
        raise SurefootError('A torch file has the weights under "model". Rename that info field.')
    with path.open("wb") as file:
        torch.save({"model": dict(weights), **info} if info else dict(weights), file)


def write_folder(
    path: Path, weights: Weights, info: Mapping[str, Any], model: Mapping[str, Any] | None
) -> None:
    """`model` is what `describe` noted. Weights outside that model get a file of their own."""
    if model is None:
        write_safetensors(path / "model.safetensors", weights, info)
        return
    prefix = model["prefix"]
    inner = {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}
    outer = {key: t for key, t in weights.items() if not key.startswith(prefix)}
    if outer:
        write_safetensors(path / OTHER_WEIGHTS, outer, {})
    if "adapters" in model:
        _write_adapters(path, inner, model)
    else:
        _write_transformers(path, inner, model)


def _write_transformers(path: Path, weights: dict[str, Tensor], model: Mapping[str, Any]) -> None:
    config = json.loads(model["config"])
    with pretrained.quiet():
        skeleton = pretrained.skeleton(model["class"], config)
        if skeleton is None:  # the user's own class, whose keys transformers leaves alone
            write_safetensors(path / "model.safetensors", weights, {})
        else:
            if "quantization_config" not in config:  # whose tensors have other names and shapes
                _require_fit(model["class"], skeleton.state_dict(), weights)
            # Its own writer knows which keys to rename, to split and to leave to their ties.
            skeleton.save_pretrained(path, state_dict=dict(weights))
    floats = [t for t in weights.values() if t.is_floating_point()]
    dtype = str(max(floats, key=Tensor.numel).dtype).removeprefix("torch.") if floats else None
    write_json(path / "config.json", {**config, "architectures": [model["class"]], "dtype": dtype})
    if model.get("generation"):
        write_json(path / "generation_config.json", json.loads(model["generation"]))


def _require_fit(name: str, expected: Weights, weights: Weights) -> None:
    """`from_pretrained` gives random values to whatever it does not find under its own names."""
    resized = [key for key, t in expected.items() if weights.get(key, t).shape != t.shape]
    missing, extra = sorted(expected.keys() - weights), sorted(weights.keys() - expected)
    if resized:
        key = resized[0]
        cause = f"{key} is {list(weights[key].shape)}, and not {list(expected[key].shape)}"
    elif missing and extra:  # either alone is harmless, as in a BERT without its pooler
        cause = f"it has {extra[0]}, and lacks {missing[0]}"
    else:
        return
    raise SurefootError(
        f"from_pretrained would not load the trained weights, as the model is not the {name} that "
        f"its config describes: {cause}. Export a .safetensors file, and load that into the model "
        "as your script builds it."
    )


def _write_adapters(path: Path, weights: Weights, model: Mapping[str, Any]) -> None:
    for name, text in model["adapters"].items():
        config = json.loads(text)
        own = _adapter_weights(weights, name, config)
        if not own:
            continue  # frozen, and stored by hash alone
        # PEFT loads any of the model's keys, though it would not save these itself.
        own |= {key: weights[key] for key in model.get("also_trained", ()) if key in weights}
        # As PEFT does, except that an only adapter needs no folder of its own.
        alone = name == "default" or len(model["adapters"]) == 1
        folder = path if alone else path / re.sub(r"[^\w-]", "_", name)
        folder.mkdir(exist_ok=True)
        own = {model["adapter_prefix"] + key: tensor for key, tensor in own.items()}
        write_safetensors(folder / "adapter_model.safetensors", own, {})
        write_json(folder / "adapter_config.json", {**config, "inference_mode": True})


def _adapter_weights(weights: Weights, name: str, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """One adapter's tensors under PEFT's keys, which leave out the adapter's name."""
    if f"prompt_encoder.{name}.embedding.weight" in weights:
        if config.get("peft_type") != "PROMPT_TUNING":
            raise SurefootError(
                f"A {config.get('peft_type')} adapter is computed by its model, so it cannot be "
                "exported from the run folder. Load the weights, and call save_pretrained."
            )
        own = {"prompt_embeddings": weights[f"prompt_encoder.{name}.embedding.weight"]}
    else:
        own = {}
    level = re.escape(name)
    for key, tensor in weights.items():
        if f".modules_to_save.{name}." in key:
            own[key.replace(f".modules_to_save.{name}.", ".")] = tensor
        elif key.endswith(f".lora_magnitude_vector.{name}.weight"):
            own[key.removesuffix(f".{name}.weight")] = tensor
        elif re.search(rf"\.{level}(\.weight|\.bias)?$", key) and ".modules_to_save." not in key:
            own[re.sub(rf"\.{level}((\.weight|\.bias)?)$", r"\1", key)] = tensor
        elif key.endswith("bias") and ".modules_to_save." not in key:
            adapted = key.endswith(".base_layer.bias") and config.get("bias", "").endswith("_only")
            if adapted or config.get("bias") == "all":
                own[key] = tensor
    return own


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def paged(makers: Mapping[K, Callable[[], Tensor]], folder: Path) -> dict[K, Tensor]:
    """Make each tensor in turn, and give them all as maps of a nameless file in `folder`.

    They are ordinary tensors to any library's writer, and the system pages them in and out.
    """
    places = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for key, make in makers.items():
            tensor = make()
            places[key] = file.tell(), tensor.to("meta")
            # Not through the map, where a full disk would be a signal and not an error.
            file.write(raw(tensor))
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            del tensor
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)

    def mapped(offset: int, form: Tensor) -> Tensor:
        if not form.numel():
            return torch.empty_like(form, device="cpu")
        flat = torch.frombuffer(memory, dtype=form.dtype, count=form.numel(), offset=offset)
        return flat.view(form.shape)

    return {key: mapped(*place) for key, place in places.items()}
