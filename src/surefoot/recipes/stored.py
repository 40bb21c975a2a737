"""What a resume takes over from the run's last start."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from surefoot.errors import Damage, SurefootError
from surefoot.folder.folder import RunFolder, stored_info
from surefoot.folder.records import RunInfo
from surefoot.folder.stages import read_stages, stage_location, started, write_stages
from surefoot.recipes.settings import CommonSettings
from surefoot.recipes.sources import Layer

# The next start has another time slot, and may be on another machine.
_ONE_START = ("max_time", "device")


@dataclass(frozen=True)
class Stored:
    settings: Layer
    data: str | None


def stored_defaults(out: str, recipe: str, kind: type[CommonSettings]) -> Stored | None:
    """The settings and the data path of the run in `out`, if it has anything to lose."""
    extra = stored_extra(out)
    if "recipe" not in extra:
        return None
    if extra["recipe"] != recipe:
        raise SurefootError(
            f"{out} holds a run of the {extra['recipe']} recipe, not of {recipe}. "
            "Choose another folder, or add --fresh to move that run aside."
        )
    # Leaving out what equals today's default keeps `model_fields_set` to what the user gave.
    values = {
        key: value
        for key, value in (kind.ADDED | extra["settings"]).items()
        if key in kind.model_fields
        and key not in _ONE_START
        and (key in extra.get("given", ()) or value != _default(kind, key))
    }
    return Stored(Layer(values, f" in {out}", whole=True), extra.get("data_path"))


@contextlib.contextmanager
def kept_if_refused(out: str) -> Iterator[None]:
    """A recipe lists its stages, with the new settings, before any stage can refuse them."""
    before = None
    with contextlib.suppress(Damage):
        before = read_stages(out)
    try:
        yield
    except SurefootError as error:
        if before and error.exit_status == SurefootError.exit_status:
            write_stages(out, before["stages"], before["extra"])
        raise


def stored_extra(out: str) -> dict[str, Any]:
    """What the recipe stored at the last start, if the run has anything to lose."""
    folder = RunFolder(out)
    with contextlib.suppress(Damage):  # The recipe writes this file anew.
        if staged := read_stages(out):
            stages = (RunFolder(stage_location(out, name)) for name in staged["stages"])
            return staged["extra"] if any(map(_has_trained, stages)) else {}
    if not started(folder):
        return {}
    info = stored_info(folder) or RunInfo()
    return (info.extra or {}) if info.origin or _has_trained(folder) else {}


def _has_trained(folder: RunFolder) -> bool:
    return started(folder) and (any(folder.steps()) or folder.metrics.tail().get("step", 0) > 0)


def _default(kind: type[CommonSettings], key: str) -> Any:
    default = kind.model_fields[key].get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        return default.model_dump(mode="json")
    return list(default) if isinstance(default, tuple) else default
