"""What a peer gave to a step, as it logs and publishes that, and the sum over a swarm."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

_COUNTS = ("step", "samples_accumulated", "mini_steps")
_AMOUNTS = ("samples_per_second", "loss")


class Contribution:
    """The local batches of one collaborative step."""

    def __init__(self) -> None:
        self.samples = self.mini_steps = 0
        self._began = time.monotonic()
        self._loss = 0.0
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, means: Mapping[str, float], weight: float, samples: int) -> None:
        self.samples += samples
        self.mini_steps += 1
        self._loss += means["loss"]
        for name, mean in means.items():
            self._sums[name][0] += mean * weight
            self._sums[name][1] += weight

    @property
    def seconds(self) -> float:
        return max(time.monotonic() - self._began, 1e-9)

    def means(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self._sums.items()}

    def record(self, step: int) -> dict[str, Any]:
        """Its loss is a sum over the local batches."""
        return {
            "step": step,
            "samples_per_second": self.samples / self.seconds,
            "samples_accumulated": self.samples,
            "loss": self._loss,
            "mini_steps": self.mini_steps,
        }


def name_of(owner: bytes) -> str:
    """A short name for a public key."""
    return hashlib.sha256(owner).hexdigest()[:10]


def is_sound(record: Any) -> bool:
    if not isinstance(record, dict) or record.keys() != {*_COUNTS, *_AMOUNTS}:
        return False
    return (
        all(type(record[key]) is int and 0 <= record[key] < 2**53 for key in _COUNTS)
        # Bounded, so that no sum of them overflows.
        and all(type(record[key]) is float and abs(record[key]) < 1e100 for key in _AMOUNTS)
        and record["samples_per_second"] >= 0
        and record["mini_steps"] > 0
    )


def overview(records: Mapping[bytes, Any], present: Iterable[bytes]) -> dict[str, Any]:
    """The swarm at one moment. A peer that is present and has no record is not in step yet."""
    sound = {owner: record for owner, record in records.items() if is_sound(record)}
    step = max((record["step"] for record in sound.values()), default=None)
    # The records of one step do not all arrive at once.
    current = [record for record in sound.values() if record["step"] + 1 >= (step or 0)]
    peers = [_row(owner, sound.get(owner)) for owner in {*sound, *present}]
    mini_steps = sum(record["mini_steps"] for record in current)
    return {
        "step": step,
        "live_peers": len(peers),
        "samples_per_second": math.fsum(record["samples_per_second"] for record in current),
        "loss": math.fsum(record["loss"] for record in current) / mini_steps if current else None,
        "peers": sorted(peers, key=lambda row: row["peer"]),
    }


def _row(owner: bytes, record: Any) -> dict[str, Any]:
    return {
        "peer": name_of(owner),
        "step": record and record["step"],
        "samples": record and record["samples_accumulated"],
        "samples_per_second": record and record["samples_per_second"],
        "loss": record and record["loss"] / record["mini_steps"],
    }
