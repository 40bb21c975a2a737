"""What tells a data set from another of its length, without loading a sample."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from xxhash import xxh3_64

from surefoot.data.mix import Mix
from surefoot.data.permutation import permuted
from surefoot.data.source import inner_datasets
from surefoot.data.tokens import Tokens

_CONTENT = ("id", "fingerprint", "rows")
"""The keys of a description that speak of the samples themselves."""
_SAMPLED_ROWS = 1024
_SAMPLED_BYTES = 4 * 2**20
_HASHED_AT_ONCE = 2**16


def identity(dataset: Any) -> dict[str, str]:
    """The part of a feed's description that comes from the data set and those inside it."""
    found: dict[str, list[str]] = defaultdict(list)
    pending = [(dataset, False)]
    while pending:
        part, named = pending.pop()
        if isinstance(given := getattr(part, "surefoot_id", None), str | int):
            found["id"].append(str(given))
            named = True
        if isinstance(part, Subset):
            found["subset"].append(indices_digest(part.indices))
        elif isinstance(part, Mix):
            shares = zip(part.counts, part.datasets, strict=True)
            found["mix"].append(" + ".join(f"{count} of {len(each)}" for count, each in shares))
        elif isinstance(part, Tokens):
            found["tokens"].append(part.hash[:16])
            found["tokenizer"].append(part.tokenizer_hash[:16])
            found["sample_length"].append(str(part.length))
        elif isinstance(fingerprint := getattr(part, "_fingerprint", None), str) and not named:
            found["fingerprint"].append(fingerprint)  # A Hugging Face data set.
            found["rows"].append(_stored_rows(part) if _is_table(part) else fingerprint)
        pending += [(inner, named) for inner in inner_datasets(part)]
    return {name: ",".join(values) for name, values in found.items()}


def splits(dataset: Any) -> list[str]:
    """A digest of each `Subset` in a data set."""
    own = [indices_digest(dataset.indices)] if isinstance(dataset, Subset) else []
    return own + [digest for inner in inner_datasets(dataset) for digest in splits(inner)]


def recognised(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """An earlier description, in the terms of a later one if both speak of the same samples.

    A Hugging Face fingerprint hashes how a table was made, paths included. So equal fingerprints
    mean equal rows, but different ones mean nothing.
    """
    newly_named = "id" in new and "id" not in old  # The user's word that nothing has changed.
    same = old.get("id") == new.get("id") and any(
        key in old and old[key] == new.get(key) for key in ("fingerprint", "rows")
    )
    if not (newly_named or same):
        return dict(old)
    kept = {key: value for key, value in old.items() if key not in _CONTENT}
    return kept | {key: new[key] for key in _CONTENT if key in new}


def indices_digest(indices: Any) -> str:
    """The same for equal indices, be they a list, a range, an array or a tensor."""
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu().numpy()
    elif not isinstance(indices, list | tuple | range | np.ndarray):
        indices = np.asarray(indices)
    hasher = xxh3_64()
    for first in range(0, max(len(indices), 1), _HASHED_AT_ONCE):
        block = indices[first : first + _HASHED_AT_ONCE]
        if isinstance(block, range) and block:
            block = np.arange(block.start, block.stop, block.step)
        block = np.asarray(block)
        if block.dtype.kind not in "iu":
            return xxh3_64(repr(np.asarray(indices).tolist()).encode()).hexdigest()
        hasher.update(block.astype("<i8").tobytes())
    return hasher.hexdigest()


def _is_table(dataset: Any) -> bool:
    return hasattr(dataset, "_indices") and hasattr(getattr(dataset, "data", None), "fast_slice")


def _stored_rows(dataset: Any) -> str:
    """A hash of a fixed sample of rows, as Arrow holds them: no transform or decoder runs."""
    size, order = len(dataset), dataset._indices
    hasher, hashed = xxh3_64(), 0
    for position in permuted(size, 0, 0, min(size, _SAMPLED_ROWS)).tolist():
        if order is not None:
            position = order.fast_slice(position, 1).column(0)[0].as_py()
        (row,) = dataset.data.fast_slice(position, 1).to_pylist()
        text = repr(_wherever_staged(row)).encode()
        hasher.update(text)
        if (hashed := hashed + len(text)) > _SAMPLED_BYTES:
            break
    return hasher.hexdigest()


def _wherever_staged(value: Any) -> Any:
    """A stored value, without the folders of its image, audio and video files."""
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"}:
            return value["bytes"] or os.path.basename(value["path"] or "")
        return [(key, _wherever_staged(value[key])) for key in sorted(value)]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_wherever_staged(item) for item in value]
    return value
