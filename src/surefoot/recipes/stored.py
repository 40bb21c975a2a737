"""What a resume takes over from the run's last start."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from surefoot.errors import SurefootError
from surefoot.recipes.settings import CommonSettings
from surefoot.recipes.sources import Layer
from surefoot.toolkit import JobFolder, without_redacted

log = logging.getLogger("surefoot")

# The next start has another time slot, and may be on another machine.
_ONE_START = ("max_time", "device")
# Unless the user chose otherwise, a run that an older release began gets today's safe defaults.
_SAFEGUARDS = ("strict", "deterministic")


@dataclass(frozen=True)
class Stored:
    settings: Layer
    data: str | None
    secret: tuple[str, ...] = ()
    """The settings that held a secret, and so were not stored whole."""

    def report_secrets(self, later: Sequence[Layer]) -> None:
        """Name those that none of the `later` layers gives again."""
        for key in self.secret:
            if not any(key in layer.values for layer in later):
                log.warning(
                    "%s held a secret, which is never stored. Give it again to use it.", key
                )


def stored_defaults(out: str, recipe: str, kind: type[CommonSettings]) -> Stored | None:
    """The settings and the data path of the run in `out`, if it has anything to lose."""
    extra = JobFolder(out).extra()
    if "recipe" not in extra:
        return None
    if extra["recipe"] != recipe:
        raise SurefootError(
            f"{out} holds a run of the {extra['recipe']} recipe, not of {recipe}. "
            "Choose another folder, or add --fresh to move that run aside."
        )
    usable, given = without_redacted(extra["settings"]), extra.get("given", ())
    # Leaving out what equals today's default keeps `model_fields_set` to what the user gave.
    values = {
        key: value
        for key, value in usable.items()
        if key in kind.model_fields
        and key not in _ONE_START
        and (key in given or (key not in _SAFEGUARDS and value != _default(kind, key)))
    }
    secret = tuple(key for key, value in extra["settings"].items() if usable.get(key) != value)
    data = without_redacted(extra).get("data_path")
    return Stored(Layer(values, f" in {out}", whole=True), data, secret)


@contextlib.contextmanager
def explaining_refusals(out: str) -> Iterator[None]:
    """Around a recipe's training. It leaves the folder as it was, if the start is refused."""
    misreading = JobFolder(out).extra().get("misreading")
    try:
        with JobFolder(out).kept_if_refused():
            yield
    except SurefootError as error:
        if not misreading or error.exit_status != SurefootError.exit_status:
            raise
        raise SurefootError(
            f"{error}\nIf you have changed nothing, this is why: the run in {out} {misreading}, "
            "which surefoot no longer does, so it cannot train on. It still predicts and exports. "
            f"To go on from its weights, train into a new folder with init_from={out}."
        ) from None


def _default(kind: type[CommonSettings], key: str) -> Any:
    default = kind.model_fields[key].get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        return default.model_dump(mode="json")
    return list(default) if isinstance(default, tuple) else default
