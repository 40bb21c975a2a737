"""run.json: what a run was started with, against which every later start is checked."""

import contextlib
import logging
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import torch

from surefoot.data import PLAN_VERSION, Cursor
from surefoot.errors import Damage, StorageError
from surefoot.folder.folder import RunFolder
from surefoot.group import Group
from surefoot.run.options import Options
from surefoot.run.settings import differences

log = logging.getLogger("surefoot")


@dataclass
class Survey:
    """What the first process finds in a folder."""

    info: dict[str, Any] | None
    steps: list[int]
    logged_step: int
    had_damage: bool

    @property
    def empty(self) -> bool:
        begun = (self.info or {}).get("origin")  # a branch that lacks its checkpoint is not new
        return not (self.steps or self.logged_step or self.had_damage or begun)

    @property
    def untrained(self) -> bool:
        """No step was ever finished here, so new settings lose nothing."""
        origin = (self.info or {}).get("origin") or {}
        return not self.had_damage and max([self.logged_step, *self.steps]) <= origin.get("step", 0)


def survey(folder: RunFolder) -> Survey:
    info, steps = stored_info(folder), folder.steps()
    if info is not None and info.get("plan", PLAN_VERSION) > PLAN_VERSION:
        raise StorageError(
            f"{folder.location} orders its samples by plan {info['plan']}, and this surefoot "
            f"knows plans up to {PLAN_VERSION}. Upgrade surefoot."
        )
    if info is not None and info != _readable_info(folder):
        log.warning("run.json is missing or damaged. Using its copy from a checkpoint.")
    had_damage = any(aside.reason == "damaged" for aside in folder.aside())
    return Survey(info, steps, folder.metrics.tail().get("step", 0), had_damage)


def stored_info(folder: RunFolder) -> dict[str, Any] | None:
    """run.json, or the copy of it in the newest manifest that can be read."""
    if info := _readable_info(folder):
        return info
    for step in reversed(folder.steps()):
        with contextlib.suppress(Damage):
            if info := folder.manifest(step).run.get("info"):
                return info
    return None


def _readable_info(folder: RunFolder) -> dict[str, Any] | None:
    with contextlib.suppress(Damage):
        info = folder.read_info()
        if info is not None and "settings" in info:
            return info
    return None


def resolve_seed(folder: RunFolder, options: Options, group: Group) -> int:
    """The seed that was asked for, else the recorded one, else torch's."""

    def recorded() -> int:
        info = (None if options.fresh else stored_info(folder)) or {}
        settings = info.get("settings") or (info.get("origin") or {}).get("settings") or {}
        return settings.get("seed", torch.initial_seed())

    return group.first(recorded) if options.seed is None else options.seed


def new_info() -> dict[str, Any]:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"id": os.urandom(8).hex(), "created": created, "plan": PLAN_VERSION}


def data_changes(info: dict[str, Any], data: dict[str, Any], cursor: Cursor) -> list[str]:
    """How the data at a resume differs from what the run had at that place."""
    by_epoch = {int(epoch): old for epoch, old in info.get("data_by_epoch", {}).items()}
    if by_epoch and cursor.batch == 0 and cursor.epoch not in by_epoch:
        return []  # this run changes its data between epochs, and this may be such a change
    old = data_in(info, cursor.epoch)
    return [] if old is None else list(differences(old, data, "data"))


def data_in(info: dict[str, Any], epoch: int) -> dict[str, Any] | None:
    by_epoch = {int(start): old for start, old in info.get("data_by_epoch", {}).items()}
    starts = [start for start in by_epoch if start <= epoch]
    return by_epoch[max(starts)] if starts else info["settings"].get("data")
