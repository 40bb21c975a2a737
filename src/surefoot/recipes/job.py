"""What a recipe is given, and what it hands back.

def train(job: Job[Settings]) -> Outcome:
    path = job.need_data("a table of sequences and labels", example="sequence,label\\nMKV,1")
    options = job.trainer_options(extra={"labels": labels}, best="max:accuracy")
    trainer = surefoot.Trainer(job.folder(), build_model, loss_fn, **options)
    trainer.fit(train, valid, collate_fn=collate, **job.fit_options())
    return Outcome("Test accuracy 0.9", files={"results.json": "..."})

def predict(folder: str, data: Path) -> Iterator[dict]:
    settings, extra = trained(folder, Settings)
"""

import os
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import surefoot
from surefoot.errors import SurefootError
from surefoot.recipes.files import digest
from surefoot.recipes.settings import CommonSettings
from surefoot.toolkit import JobFolder, seconds, without_redacted

S = TypeVar("S", bound=CommonSettings)

_TRAINER_SETTINGS = (
    *("seed", "batch_size", "micro_batch_size", "eval_batch_size", "eval_every", "patience"),
    *("scheduler", "clip_norm", "clip_norm_type", "precision", "activation_checkpointing"),
    *("compile", "strategy", "elastic_bits", "device", "deterministic", "trackers", "progress"),
    *("save_every", "keep", "keep_best", "keep_every", "watchdog", "strict"),
)


@dataclass(frozen=True)
class Outcome:
    """Text to print, and files to write into the run folder. Only the first process does both."""

    text: str
    files: Mapping[str, str | bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Job(Generic[S]):
    """One `surefoot train` command, with its settings resolved."""

    recipe: str
    settings: S
    data: Path | None
    out: str
    fresh: bool = False
    began: float = field(default_factory=time.monotonic)

    def need_data(self, what: str, *, example: str) -> Path:
        """The `--data` path. Without one, says `what` the recipe needs and shows an example."""
        if self.data is None:
            raise SurefootError(
                f"The {self.recipe} recipe needs --data PATH: {what}. For example:\n\n"
                + textwrap.indent(example.strip("\n"), "    ")
            )
        return self.data

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The `extra` of the run that this start goes on with. Empty if it has none to lose."""
        return {} if self.fresh else self.place.extra()

    @cached_property
    def imported(self) -> str | None:
        """The checkpoint that the folder was imported from, if this is its first start."""
        return None if self.fresh or self.stored else self.place.imported_from()

    @cached_property
    def place(self) -> JobFolder:
        return JobFolder(self.out)

    def folder(self, stage: str | None = None) -> str:
        """The run folder, or that of one stage."""
        return self.out if stage is None else self.place.stage(stage)

    def declare_stages(self, names: Sequence[str], extra: Mapping[str, Any] | None = None) -> None:
        """Make the folder one of several runs. Every process calls it, before the first stage."""
        self.place.declare_stages(names, self._extra(extra), fresh=self.fresh)

    def trainer_options(
        self,
        *,
        data: str | Iterable[Path] | None = None,
        config: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> dict[str, Any]:
        """Keywords for `surefoot.Trainer`.

        `data` identifies the input: the files that were read, or a digest of their content.
        The default is the `--data` file, or the files directly in that folder.
        `config` replaces `settings.config()`, for a stage that only some settings affect.
        `extra` is JSON that `trained` gives back. `overrides` are any other Trainer keywords.
        """
        settings = self.settings
        if data is None:
            data = _files_at(self.data) if self.data else ()
        # A swarm's steps depend on who is there, so it refuses to promise the same bits.
        in_swarm = (overrides.get("strategy") or settings.strategy)["name"].lower() == "swarm"
        by_default = "deterministic" not in settings.model_fields_set
        return {
            **{name: getattr(settings, name) for name in _TRAINER_SETTINGS},
            "deterministic": settings.deterministic and not (in_swarm and by_default),
            "optimizer": {**settings.optimizer, "lr": settings.lr},
            "fresh": self.fresh,
            "max_time": self._seconds_left(),
            "config": {
                "recipe": self.recipe,
                "data": data if isinstance(data, str) else digest(data),
                **(settings.config() if config is None else config),
            },
            "extra": self._extra(extra),
            **overrides,
        }

    def fit_options(self) -> dict[str, Any]:
        """Keywords for `Trainer.fit`."""
        settings = self.settings
        return {"steps": settings.steps, "epochs": settings.epochs, "workers": settings.workers}

    def _seconds_left(self) -> float | None:
        """The limit is on the whole command, with its reading of data and its earlier stages."""
        if self.settings.max_time is None:
            return None
        limit = seconds("max_time", self.settings.max_time)
        return max(limit - (time.monotonic() - self.began), 1e-3)

    def _extra(self, extra: Mapping[str, Any] | None) -> dict[str, Any]:
        return {
            **(extra or {}),
            "recipe": self.recipe,
            "settings": self.settings.as_json(),
            "given": sorted(self.settings.model_fields_set),
            "data_path": str(self.data.resolve()) if self.data else None,
        }


def trained(folder: str, kind: type[S]) -> tuple[S, dict[str, Any]]:
    """The settings that a run was trained with, and the `extra` that its recipe stored."""
    extra = surefoot.status(folder)["extra"]
    return kind.model_validate(without_redacted(extra["settings"])), extra


def best_if_any(folder: str) -> str | None:
    """`which`, for a Trainer. An import or a branch that has trained no further has no best."""
    return "best" if (surefoot.status(folder)["best"] or {}).get("scores") else None


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(each for each in path.iterdir() if each.is_file() and each.name[0] != ".")
