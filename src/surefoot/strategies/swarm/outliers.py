"""Whose gradient is too large to be averaged. Every member of a round decides it alike."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

BOUND = 10.0
"""How many times the others' norm a peer's may be."""

_MEMORY = 0.9


class Size(NamedTuple):
    """What a peer says of its gradient before a round."""

    name: str
    norm: float
    usual: float
    """The mean of its recent norms: an easy batch must not make outliers of the others."""
    samples: int

    def then(self, norm: float, samples: int) -> "Size":
        """The same peer's next one."""
        usual = _MEMORY * self.usual + (1 - _MEMORY) * norm if self.samples else norm
        return Size(self.name, norm, usual, samples)


def outliers(said: Mapping[Any, Any]) -> dict[Any, tuple[str, float]]:
    """The name of each peer whose norm exceeds the bound by most others', and by what factor."""
    sizes = {peer: Size(*told["gradient"]) for peer, told in said.items() if _has_size(told)}
    found = {}
    for peer, size in sizes.items():
        # A mean over fewer samples is noisier, and so longer, with nothing wrong.
        limits = sorted(
            max(other.norm, other.usual) * math.sqrt(max(1, other.samples / size.samples))
            for key, other in sizes.items()
            if key != peer
        )
        if limits and size.norm > BOUND * (middle := limits[len(limits) // 2]):
            found[peer] = size.name, size.norm / middle if middle else math.inf
    return found


def agreed(said: Mapping[Any, Any], count: int) -> list[bool]:
    """For each buffer, whether its sizes on the members that were averaged are within the bound.

    A normalisation layer hides inputs in the wrong unit from the gradient. Of two peers, nothing
    says which has the right unit, so each then keeps its own statistics.
    """
    try:
        rows = [told["note"] for told in said.values() if told["note"] is not None]
        columns = list(zip(*rows, strict=True))
        if len(columns) == count:
            return [max(each) <= BOUND * min(each) for each in columns]
    except (LookupError, TypeError, ValueError):
        pass
    return [False] * count


def _has_size(told: Any) -> bool:
    """A stranger may say anything."""
    match told:
        case {"gradient": [str(name), float(norm), float(usual), int(samples)]}:
            return name.isalnum() and samples > 0 and norm >= 0 and usual >= 0
    return False
