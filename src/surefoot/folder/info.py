"""run.json's content: making it, finding a sound copy, and the data that it records."""

import contextlib
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from surefoot.errors import Damage
from surefoot.folder.folder import RunFolder


def identity() -> dict[str, Any]:
    """What tells a new run from every other."""
    return {"id": os.urandom(8).hex(), "created": datetime.now(UTC).isoformat(timespec="seconds")}


def stored_info(folder: RunFolder) -> dict[str, Any] | None:
    """run.json, or else a checkpoint's copy of it."""
    return readable_info(folder) or copied_info(folder)


def readable_info(folder: RunFolder) -> dict[str, Any] | None:
    with contextlib.suppress(Damage):
        info = folder.read_info()
        if info is not None and "settings" in info:
            return info
    return None


def copied_info(folder: RunFolder) -> dict[str, Any] | None:
    """The copy of run.json in the newest manifest that can be read."""
    for step in reversed(folder.steps()):
        with contextlib.suppress(Damage):
            if info := folder.manifest(step).run.get("info"):
                return info
    return None


def data_in(info: Mapping[str, Any], epoch: int) -> dict[str, Any] | None:
    """The data that the run had in an epoch."""
    by_epoch = {int(start): old for start, old in info.get("data_by_epoch", {}).items()}
    starts = [start for start in by_epoch if start <= epoch]
    return by_epoch[max(starts)] if starts else (info.get("settings") or {}).get("data")
