"""The runs that make up the experiment, and the settings on which each depends."""

import json
import os
from dataclasses import dataclass
from typing import Any

import surefoot
from surefoot.errors import SurefootError
from surefoot.recipes.weak_to_strong.settings import LossName, Role, Settings
from surefoot.toolkit import redacted

WEAK, CEILING = "weak", "strong-ceiling"
_NOT_SHARED = {"weak", "strong", "lr", "optimizer", "losses", "confidence", "results"}


@dataclass(frozen=True)
class Stage:
    """One run. A student learns from the weak model's labels; the others, from true ones."""

    name: str
    role: Role
    loss: LossName = "cross-entropy"
    student: bool = False

    @property
    def part(self) -> str:
        """The rows that it trains on. Students and ceiling differ only in their labels."""
        return "weak" if self.role == "weak" else "labelled"

    def config(self, settings: Settings) -> dict[str, Any]:
        """What decides this stage's result, so that no other setting makes it train again."""
        config = {k: v for k, v in settings.config().items() if k not in _NOT_SHARED}
        model = settings.resolved(self.role).model_dump(
            mode="json", exclude=set(settings.MAY_CHANGE)
        )
        config |= {f"{self.role}.{key}": value for key, value in model.items()}
        if self.loss == "confidence":
            config |= {f"confidence.{key}": value for key, value in settings.confidence}
        return config | {"loss": self.loss}

    def tracker(self, given: dict[str, Any], out: str) -> dict[str, Any]:
        """A tracker's options for this stage, which must not take another's file or name."""
        own = dict(given)
        if isinstance(path := given.get("path"), str) and path:
            stem, suffix = os.path.splitext(path)
            is_file = given["name"] == "csv"
            own["path"] = f"{stem}-{self.name}{suffix}" if is_file else f"{path}/{self.name}"
        if given["name"] in ("mlflow", "wandb"):
            experiment = given.get("run_name") or os.path.basename(out.rstrip("/"))
            own["run_name"] = f"{experiment}/{self.name}"
        return own


def plan(settings: Settings) -> list[Stage]:
    students = [Stage(f"strong-on-weak-{loss}", "strong", loss, True) for loss in settings.losses]
    return [Stage(WEAK, "weak"), *students, Stage(CEILING, "strong")]


def stored_config(folder: str) -> dict[str, Any] | None:
    """The config of a stage that has trained for at least a step."""
    try:
        state = surefoot.status(folder)
    except SurefootError:
        return None  # Not started. If it is unreadable instead, its Trainer says so.
    return state["config"] if state["step"] else None


def refuse_changes(folder: str, config: dict[str, Any]) -> None:
    """The Trainer would refuse too, but only after the stages before this one had trained."""
    stored = stored_config(folder)
    if stored is None:
        return
    changes = [
        "other data" if key == "data" else f"{key}={_shown(stored[key])}, not {_shown(value)}"
        for key, value in redacted(config).items()
        if stored.get(key, value) != value
    ]
    if changes:
        raise SurefootError(
            f"{folder} was trained with {'; '.join(changes)}. Go back to that to reuse it; move "
            "that folder away to train this stage again; or pass --fresh to train them all again."
        )


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
