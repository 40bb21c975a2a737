"""Which key of a file is which key of a model. Pure functions of the names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from surefoot import _torch

_WRAPPERS = {*_torch.WRAPPER_CHILDREN, "_forward_module"}
_CACHE = re.compile(r"(^|[._])(cos|sin)(_cached?)?$")


def unwrapped(keys: Collection[str]) -> dict[str, str]:
    """Each key without the levels that wrappers add. `module` goes only where all keys have it."""
    bare = {key: ".".join(p for p in key.split(".") if p not in _WRAPPERS) for key in keys}
    while bare and all(key.startswith("module.") for key in bare.values()):
        bare = {old: key.removeprefix("module.") for old, key in bare.items()}
    inner = [key for key in bare.values() if "transformer." in key]
    if all("transformer.module." in key or key.startswith("lm.") for key in inner):
        bare = {old: k.replace("transformer.module.", "transformer.") for old, k in bare.items()}
    return bare if len(set(bare.values())) == len(bare) else {key: key for key in keys}


def is_rotary_cache(key: str) -> bool:
    return _CACHE.search(key) is not None


def pair(live: Iterable[str], saved: Iterable[str], old: str = "", new: str = "") -> dict[str, str]:
    """The saved key for each live key that has one, with the prefix `old` read as `new`.

    Names that differ only by wrappers' levels are paired too, unless that is ambiguous.
    """
    renamed = {new + key.removeprefix(old): key for key in saved if key.startswith(old)}
    live = list(live)
    pairs = {key: renamed.pop(key) for key in live if key in renamed}
    waiting = _by_plain_name(key for key in live if key not in pairs)
    offered = _by_plain_name(renamed)
    return pairs | {key: renamed[offered[name]] for name, key in waiting.items() if name in offered}


def _by_plain_name(keys: Iterable[str]) -> dict[str, str]:
    names = {key: _plain(key) for key in keys}
    counts = Counter(names.values())
    return {name: key for key, name in names.items() if counts[name] == 1}


def _plain(key: str) -> str:
    key = re.sub(r"(\.lora_\w+)\.default\b", r"\1", key)  # PEFT saves without the adapter's name
    return ".".join(part for part in key.split(".") if part != "module" and part not in _WRAPPERS)


def prefixes(keys: Iterable[str], depth: int = 2) -> list[str]:
    """The leading levels of the keys, shortest first, from the empty one on."""
    found = {"": None}
    for levels in range(1, depth + 1):
        parts = (key.split(".") for key in keys)
        found |= {".".join(each[:levels]) + ".": None for each in parts if len(each) > levels}
    return list(found)


def with_ties(pairs: Mapping[str, str], identities: Mapping[str, int]) -> dict[str, str]:
    """Give each live key that a file left out the saved key of the tensor that it is tied to."""
    by_identity = {identities[key]: saved for key, saved in pairs.items() if key in identities}
    tied = {key: by_identity[each] for key, each in identities.items() if each in by_identity}
    return {**tied, **pairs}
