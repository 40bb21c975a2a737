"""An imported checkpoint meets a live run: its keys and positions become the run's names."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from surefoot.convert.importing import grouping, keys
from surefoot.convert.importing.grouping import Binding, Parameter
from surefoot.errors import SurefootError
from surefoot.folder.records import Origin
from surefoot.state import modules
from surefoot.state.tensors import Shard, Stored

ENTRY = "_imported"
"""The entry that holds old optimizers and schedulers, as their trainer saved them."""

# Constants that older releases of a model saved, and newer ones compute.
_COMPUTED = re.compile(r"(^|\.)(inv_freq|masked_bias|attn\.bias|position_ids|token_type_ids)$")
_NUMBER = re.compile(r"\d+")
_SPARE = "spare: "


def fit(
    model: nn.Module,
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    olds: Mapping[str, Any],
    lives: Mapping[str, list[list[str]]],
    names: Mapping[Tensor, str],
    origin: Origin,
    warn: Callable[[str], None],
) -> tuple[dict[str, str], dict[str, tuple[str, Binding]]]:
    """The file's key for each of the model's, and what each live optimizer takes of the old ones.

    `live` and `saved` are the weights; `lives` and `olds`, the optimizers. Weights that are another
    model's are refused. Those that the model lacks are let go only if they never trained.
    """
    pairs, spare = _paired(live, saved)
    in_model_order = (pairs[key] for key in live if key in pairs)
    order = list(saved if origin.ordered else in_model_order)
    found = parameters(model, live, pairs, order, names)
    bound, idle = None, {key for key in spare if _never_runs(key, model)}
    if spare and origin.ordered and lives and any(old["state"] for old in olds.values()):
        # The old optimizer numbered them with the rest, and keeps no state if they had no gradient.
        places = {key: index for index, key in enumerate(order)}
        ghosts = [Parameter(_SPARE + k, k, (), True, "", spare=True) for k in spare]
        every = sorted([*found, *ghosts], key=lambda each: places[each.key])
        with suppress(SurefootError):
            bound = bind(olds, lives, every, origin.groupings)
            numbered = {name for _, binding in bound.values() for name in binding.values()}
            # A deeper model's further layers are another matter, even if they were frozen.
            kinds = {_NUMBER.sub("", key) for key in pairs.values()}
            idle |= {k for k in spare if _SPARE + k in numbered and _NUMBER.sub("", k) not in kinds}
    pair_weights(live, saved, warn, idle)
    if olds and not lives:
        warn("The old optimizer's state is not used: this run has no optimizer.")
    if bound is None:
        bound = bind(olds, lives, found, origin.groupings) if lives else {}
    return pairs, bound


def _never_runs(key: str, model: nn.Module) -> bool:
    """ESM's contact head, and the table of positions that it once kept beside rotary ones."""
    if key.endswith("embeddings.position_embeddings.weight"):
        return any("rotary" in name for name, _ in model.named_modules())
    return "contact_head" in key.split(".")


def pair_weights(
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    warn: Callable[[str], None],
    idle: Collection[str] = (),
) -> dict[str, str]:
    """The file's key for each of the model's. Refuses any misfit but the `idle` keys."""
    pairs, spare = _paired(live, saved)
    absent = {k for k, v in live.items() if k not in pairs and _is_computed(k, v)}
    problems = modules.differences(
        {key: value for key, value in live.items() if key not in absent},
        {key: saved[old] for key, old in pairs.items()}
        | {key: saved[key] for key in spare if key not in idle},
    )
    if problems:
        raise misfit(problems)
    used = set(pairs.values())
    if unused := [key for key in saved if key not in used]:
        warn(f"The model has no use for {len(unused)} old tensors: {', '.join(unused[:5])}")
    return pairs


def _paired(live: Mapping[str, Any], saved: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """The file's key for each of the model's, and the old model's keys that the model lacks."""
    moves = [(old, "") for old in keys.prefixes(saved)] + [("", new) for new in keys.prefixes(live)]
    choices = {move: keys.pair(live, saved, *move) for move in moves}
    most = max(map(len, choices.values()))
    (prefix, _), pairs = next(item for item in choices.items() if len(item[1]) == most)
    rivals = [old for (old, _), other in choices.items() if len(other) == most and other != pairs]
    if prefix and rivals:
        raise SurefootError(
            f"The imported checkpoint holds this model twice, under {prefix!r} and {rivals[0]!r}. "
            "Train a module that holds both, as the old script did."
        )
    used = set(pairs.values())
    unused = [key for key in saved if key not in used]
    pairs = keys.with_ties(
        pairs, {k: id(v) for k, v in live.items() if isinstance(v, Tensor | Shard)}
    )
    return pairs, [k for k in unused if k.startswith(prefix) and not _is_computed(k, saved[k])]


def _is_computed(key: str, value: Any) -> bool:
    named = keys.is_rotary_cache(key) or _COMPUTED.search(key) is not None
    return named and not isinstance(value, nn.Parameter)


def misfit(problems: list[str]) -> SurefootError:
    more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
    return SurefootError(
        "The model does not fit the checkpoint that this run starts from: "
        f"{'; '.join(problems[:5])}{more}. To take only the weights that match, call "
        "surefoot.load_matching (in a recipe, init_from=) and train in a new folder."
    )


def weights(live: Mapping[str, Any], saved: Mapping[str, Any], pairs: Mapping[str, str]) -> Any:
    """The saved weights under the model's keys. What the model computes stays as it is."""
    return {
        key: saved[pairs[key]] if key in pairs else Stored(tuple(value.shape), value.dtype, None)
        for key, value in live.items()
    }


def parameters(
    model: nn.Module,
    live: Mapping[str, Any],
    pairs: Mapping[str, str],
    order: Iterable[str],
    names: Mapping[Tensor, str],
) -> list[Parameter]:
    """The model's parameters, each once, in `order`: that of the old model's keys.

    Shapes come from `live`, the captured weights, as an engine may have emptied the parameters.
    """
    places = {key: index for index, key in enumerate(order)}
    slots = []
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if (key := modules.bare_key(model, path)) in pairs:
            layer = type(model.get_submodule(path.rpartition(".")[0])).__name__
            shape = tuple(live[key].shape)
            slots.append(
                Parameter(names[parameter], pairs[key], shape, parameter.requires_grad, layer)
            )
    found: dict[str, Parameter] = {}
    for slot in sorted(slots, key=lambda slot: places[slot.key]):
        found.setdefault(slot.name, slot)  # a tied one counts where it first appears
    return list(found.values())


def bind(
    olds: Mapping[str, Any],
    lives: Mapping[str, list[list[str]]],
    found: list[Parameter],
    known: list[str],
) -> dict[str, tuple[str, Binding]]:
    """As `grouping.bind`, after any names that the old groups have are made the model's."""
    named = {
        role: {**old, "param_groups": [_renamed(group, found) for group in old["param_groups"]]}
        for role, old in olds.items()
    }
    return grouping.bind(named, lives, found, known)


def _renamed(group: dict[str, Any], found: list[Parameter]) -> dict[str, Any]:
    listed = group.get("param_names") or []
    ours = {p.key: p.name for p in found} | {p.name: p.name for p in found}
    names = {theirs: ours[key] for key, theirs in keys.pair(ours, listed).items()}
    return {**group, "param_names": [names.get(name, name) for name in listed]}


def optimizer(old: Mapping[str, Any], binding: Binding) -> dict[str, Any]:
    """An old optimizer in the form that surefoot saves one."""
    state: dict[str, Any] = {}
    groups = []
    for group in old["param_groups"]:
        # Apex and DeepSpeed count steps for a whole group.
        shared = {"step": group["step"]} if "step" in group else {}
        state |= {
            binding[i]: shared | old["state"][i] for i in group["params"] if i in old["state"]
        }
        settings = {key: value for key, value in group.items() if key != "param_names"}
        kept = [binding[index] for index in group["params"]]
        groups.append({**settings, "params": [n for n in kept if not n.startswith(_SPARE)]})
    return {"state": state, "param_groups": groups}
