"""What peers must agree on to train together."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from surefoot.errors import SurefootError

log = logging.getLogger("surefoot")

PROTOCOL = 2
# Weights come from the swarm whatever the seed, and each peer may have its own data.
_OWN = ("seed", "data", "state", "init_from")
_OWN_CONFIG = (*_OWN, "split_column")


def terms_of(
    entries: Mapping[str, Any], trained: Iterable[Tensor], settings: Mapping[str, Any], target: int
) -> dict[str, Any]:
    """`settings` are those that a resume compares."""
    model: nn.Module = entries["model"]
    learnt = set(trained)
    tensors = [
        (key, str(value.dtype), list(value.shape), value in learnt)
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    ]
    terms = {key: value for key, value in settings.items() if key not in _OWN}
    terms["config"] = {k: v for k, v in (terms.get("config") or {}).items() if k not in _OWN_CONFIG}
    for name, entry in entries.items():
        if name.startswith("scheduler") and getattr(entry, "total", None):
            terms[f"the steps of the {name}"] = entry.total
    size = sum(parameter.numel() for parameter in model.parameters())
    described = f"{size:,} parameters, layout {digest(tensors)}"
    return json.loads(
        json.dumps({"protocol": PROTOCOL, "model": described, "batch_size": target, **terms})
    )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def record(terms: Mapping[str, Any], data: Any) -> str:
    return json.dumps({"terms": terms, "data": data})


def check(terms: Mapping[str, Any], data: Any, records: Iterable[Any]) -> None:
    """Refuse to join unless some live peer has the same terms, or there is none."""
    others = []
    for text in records:
        with contextlib.suppress(TypeError, ValueError, KeyError, RecursionError):
            other = json.loads(text)
            others.append((dict(other["terms"]), other["data"]))
    agreeing = [their_data for theirs, their_data in others if theirs == terms]
    if others and not agreeing:
        found = min((list(_differences(theirs, terms, "")) for theirs, _ in others), key=len)
        raise SurefootError(
            "This peer cannot join, because the swarm has another model or other settings:\n"
            + "".join(f"  {line}\n" for line in found[:12])
            + "Use the swarm's, or give the strategy another prefix to start a separate swarm."
        )
    if agreeing and data not in agreeing:
        log.warning("This peer trains on other data than the rest of the swarm.")


def _differences(theirs: Any, mine: Any, path: str) -> Iterator[str]:
    if isinstance(theirs, list) and isinstance(mine, list) and len(theirs) == len(mine):
        theirs, mine = dict(enumerate(theirs)), dict(enumerate(mine))
    if isinstance(theirs, dict) and isinstance(mine, dict):
        for key in {**mine, **theirs}:
            inner = f"{path}.{key}" if path else str(key)
            yield from _differences(theirs.get(key), mine.get(key), inner)
    elif theirs != mine:
        # A stranger's text must not reach the terminal as it is.
        yield f"{ascii(path)[1:-1]:.80} is {theirs!r:.80} in the swarm, and {mine!r:.80} here"
