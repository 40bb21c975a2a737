"""DeepSpeed's checkpoints, put together from each process's partition without DeepSpeed."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.convert.importing import keys, layouts
from surefoot.convert.importing.contents import Old, is_optimizer, updates, whole_number
from surefoot.convert.importing.files import read_file
from surefoot.convert.importing.pickles import Foreign
from surefoot.errors import SurefootError

SAPROT_TAG = "deepspeed_ckpt"

Shapes = dict[str, tuple[int, ...]]


def find(folder: Path) -> Path | None:
    """The folder that holds DeepSpeed's own files, if this is its checkpoint."""
    if (folder / SAPROT_TAG).is_dir():
        return folder / SAPROT_TAG
    if any(folder.glob("*_model_states.pt")):
        return folder
    if (folder / "latest").is_file():
        tag = (folder / "latest").read_text(errors="replace").strip()
        tagged = next((each for each in folder.iterdir() if each.name == tag), None)
        if tagged is None:
            raise SurefootError(f"{folder / 'latest'} names {tag!r:.80}, which is not beside it.")
        return tagged
    return None


def read(tagged: Path, folder: Path, beside: Path | None, *, training: bool) -> Old:
    """`beside` is the trainer's own file, which has the epoch and the model's own keys."""
    try:
        engine = _assemble(tagged)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise SurefootError(
            f"The DeepSpeed checkpoint in {tagged} cannot be put together: {cause}. It needs "
            "every process's files, from one save."
        ) from error
    if training and (folder / "trainer_state.json").is_file():
        engine.left.append("trainer_state.json")
    if beside is None:
        return engine

    old = layouts.interpret(read_file(beside), beside)
    old.layout = "a SaProt checkpoint under DeepSpeed"
    # The engine wraps a module that holds the model, so its keys have further levels.
    choices = (keys.pair(old.weights, engine.weights, p) for p in keys.prefixes(engine.weights))
    pairs = max(choices, key=len)
    if len(pairs) < len(old.weights):
        absent = next(key for key in old.weights if key not in pairs)
        raise SurefootError(f"{beside} and {tagged} hold different models: only one has {absent}.")
    # The engine's are the float32 weights that the optimizer updates, and whole under ZeRO-3.
    old.weights = {key: engine.weights[pairs[key]] for key in old.weights}
    own = {theirs: ours for ours, theirs in pairs.items()}
    old.optimizers, old.schedulers = engine.optimizers, old.schedulers or engine.schedulers
    old.groupings = ("one", "by name")
    for group in old.optimizers.get("", {}).get("param_groups", ()):
        if "param_names" in group:
            group["param_names"] = [own.get(name, name) for name in group["param_names"]]
    layouts.correct_step(old, engine.step)
    return old


def _by_rank(tagged: Path, kind: str) -> list[Any]:
    files = sorted(tagged.glob(f"*_{kind}_states.pt"))
    if any("mp_rank_00_" not in file.name for file in files):
        raise ValueError("it is split by tensor, pipeline or expert parallelism")
    ranks = {int(m[1]) if (m := re.search(r"pp_rank_(\d+)", f.name)) else 0: f for f in files}
    if sorted(ranks) != list(range(len(files))):
        raise ValueError(f"it has the {kind} files of processes {sorted(ranks)} only")
    return [read_file(ranks[rank]) for rank in sorted(ranks)]


def _assemble(tagged: Path) -> Old:
    models = _by_rank(tagged, "model")
    if not models:
        raise ValueError("it has no *_model_states.pt file")
    first = models[0]
    old = Old("a DeepSpeed checkpoint", dict(first["module"] or {}))
    if isinstance(first.get("lr_scheduler"), dict):
        old.schedulers[""] = first["lr_scheduler"]
    if first.get("param_shapes"):
        parts = [each["optimizer_state_dict"] for each in _by_rank(tagged, "optim")]
        old.optimizers[""] = _from_partitions(old.weights, models, parts)
    elif is_optimizer(first.get("optimizer")):
        old.optimizers[""] = first["optimizer"]
    elif first.get("optimizer") is not None:
        raise ValueError("its optimizer is DeepSpeed's half-precision one, without ZeRO")
    old.step = whole_number(first.get("global_steps")) or updates(old.optimizers.get(""))
    return old


def _from_partitions(weights: dict[str, Any], models: list[Any], parts: list[Any]) -> Any:
    """Put whole parameters into `weights`, and return the optimizer's state with their names."""
    if not parts:
        raise ValueError("it has no *_optim_states.pt file")
    count, stage = parts[0]["partition_count"], parts[0].get("zero_stage", 1)
    count = max(count) if isinstance(count, list) else count
    if count != len(parts):
        raise ValueError(f"it was saved by {count} processes, and has the files of {len(parts)}")
    third = (stage.args[0] if isinstance(stage, Foreign) else stage) == 3
    flats = [p["fp32_flat_groups" if third else "single_partition_of_fp32_groups"] for p in parts]
    inner = [p["optimizer_state_dict" if third else "base_optimizer_state"] for p in parts]
    if not all(map(is_optimizer, inner)):
        raise ValueError("its optimizer's state is in the elastic or the offloaded form")

    shaped = models[0]["param_shapes"]
    gaps = parts[0].get("param_alignment_paddings") or [[0] * len(shapes) for shapes in shaped]
    state: dict[str, dict[str, Any]] = {name: {} for shapes in shaped for name in shapes}
    for index, (shapes, gap) in enumerate(zip(shaped, gaps, strict=True)):
        split: Any = _split_each if third else partial(_split_joined, gaps=gap)
        weights |= split([own[index] for own in flats], shapes)
        for key, value in inner[0]["state"].get(index, {}).items():
            whole = dict.fromkeys(shapes, value)
            if isinstance(value, Tensor) and value.ndim and key != "step":
                whole = split([own["state"][index][key] for own in inner], shapes)
            for name in shapes:
                state[name][key] = whole[name]
    groups = []
    for group in inner[0]["param_groups"]:  # ZeRO-3 cuts a large one into several flat tensors
        names = [name for index in group["params"] for name in shaped[index]]
        groups.append({**group, "params": names, "param_names": names})

    for name, shape in (models[0].get("frozen_param_shapes") or {}).items() if third else ():
        fragments = [each["frozen_param_fragments"][name].flatten() for each in models]
        weights |= _split_each(fragments, {name: shape})
    for name, original in (models[0].get("shared_params") or {}).items():
        weights[name] = weights[original]
    return {"state": {k: v for k, v in state.items() if v}, "param_groups": groups}


def _split_joined(pieces: list[Tensor], shapes: Shapes, gaps: list[int]) -> dict[str, Tensor]:
    """Stages 1 and 2 lay a group's tensors end to end, and cut that among the processes."""
    sizes = [math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True)]
    flat = torch.cat(pieces)
    if not 0 <= flat.numel() - sum(sizes) < 2 * len(pieces):
        raise ValueError(f"a group has {flat.numel()} numbers for parameters of {sum(sizes)}")
    tensors = flat[: sum(sizes)].split(sizes)
    return {
        name: tensor[: math.prod(shape)].view(shape)
        for (name, shape), tensor in zip(shapes.items(), tensors, strict=True)
    }


def _split_each(pieces: list[Tensor], shapes: Shapes) -> dict[str, Tensor]:
    """Stage 3 pads each tensor, and cuts it among the processes."""
    sizes = [math.ceil(math.prod(shape) / len(pieces)) for shape in shapes.values()]
    columns = zip(*(piece.split(sizes) for piece in pieces), strict=True)
    return {
        name: torch.cat(column)[: math.prod(shape)].view(shape)
        for (name, shape), column in zip(shapes.items(), columns, strict=True)
    }
