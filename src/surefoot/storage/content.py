"""What stored bytes are held to: a checksum, strict JSON and a limit on their size."""

import json
import math
from typing import Any

import xxhash

MAX_BYTES = 256 << 20


class Invalid(Exception):
    """Stored content breaks the format. The caller knows the file, and raises Damage."""


def checksum(buffer: Any) -> str:
    return xxhash.xxh3_128_hexdigest(buffer)


def _finite(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return value


def parse_json(data: bytes | bytearray) -> Any:
    try:
        return json.loads(data, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"it is not valid JSON ({error})") from None
