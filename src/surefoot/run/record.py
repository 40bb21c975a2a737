"""run.json: what a run was started with, against which every later start is checked."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from surefoot.data import PLAN_VERSION, Cursor
from surefoot.errors import StorageError
from surefoot.folder.folder import RunFolder
from surefoot.folder.info import copied_info, data_in, identity, readable_info, stored_info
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
    readable = readable_info(folder)
    info, steps = readable or copied_info(folder), folder.steps()
    if info is not None and info.get("plan", PLAN_VERSION) > PLAN_VERSION:
        raise StorageError(
            f"{folder.location} orders its samples by plan {info['plan']}, and this surefoot "
            f"knows plans up to {PLAN_VERSION}. Upgrade surefoot."
        )
    if info is not None and readable is None:
        log.warning("run.json is missing or damaged. Using its copy from a checkpoint.")
    had_damage = any(aside.reason == "damaged" for aside in folder.aside())
    return Survey(info, steps, folder.metrics.tail().get("step", 0), had_damage)


def resolve_seed(folder: RunFolder, options: Options, group: Group) -> int:
    """The seed that was asked for, else the recorded one, else torch's."""

    def recorded() -> int:
        info = (None if options.fresh else stored_info(folder)) or {}
        settings = info.get("settings") or (info.get("origin") or {}).get("settings") or {}
        return settings.get("seed", torch.initial_seed())

    return group.first(recorded) if options.seed is None else options.seed


def new_info() -> dict[str, Any]:
    return {**identity(), "plan": PLAN_VERSION}


def data_changes(info: dict[str, Any], data: dict[str, Any], cursor: Cursor) -> list[str]:
    """How the data at a resume differs from what the run had at that place."""
    by_epoch = info.get("data_by_epoch")
    if by_epoch and cursor.batch == 0 and str(cursor.epoch) not in by_epoch:
        return []  # this run changes its data between epochs, and this may be such a change
    old = data_in(info, cursor.epoch)
    return [] if old is None else list(differences(old, data, "data"))
