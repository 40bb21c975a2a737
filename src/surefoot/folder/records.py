"""What run.json and a manifest's "run" hold, as frozen records.

People edit run.json by hand, and `status` must describe any folder. So a value that is missing or
has the wrong type reads as its default.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from types import UnionType
from typing import Any, ClassVar, Self, get_args, get_origin

Json = dict[str, Any]


@dataclass(frozen=True)
class _Record:
    _optional: ClassVar[tuple[str, ...]] = ()
    """Keys that are left out while they have their default."""

    @classmethod
    def of(cls, content: Any) -> Self:
        found = {}
        for each in fields(cls) if isinstance(content, Mapping) else ():
            value = content.get(each.name)
            kinds: Any = get_args(each.type) if isinstance(each.type, UnionType) else [each.type]
            for kind in kinds:
                kind = get_origin(kind) or kind
                if issubclass(kind, _Record) and isinstance(value, Mapping):
                    found[each.name] = kind.of(value)
                elif isinstance(value, kind):
                    found[each.name] = value
        return cls(**found)

    def as_json(self) -> Json:
        blank = type(self)()
        return {
            key: value.as_json() if isinstance(value, _Record) else value
            for key, value in vars(self).items()
            if key not in self._optional or value != getattr(blank, key)
        }


@dataclass(frozen=True)
class Origin(_Record):
    """Where the first checkpoint of a branched or imported run came from."""

    _optional = ("parent",)

    kind: str = "branch"
    step: int = 0
    settings: Json | None = None
    """Those that the checkpoint was written under. An import has none."""
    parent: Json | None = None
    # The rest describes an imported file.
    source: str = ""
    layout: str = ""
    groupings: list[str] = field(default_factory=list)
    ordered: bool = False
    epoch: int | None = None
    batch: int | None = None

    @property
    def imported(self) -> bool:
        return self.kind == "import"

    def as_json(self) -> Json:
        content, shared = super().as_json(), ("kind", "step", "settings", "parent")
        return {key: value for key, value in content.items() if self.imported or key in shared}


@dataclass(frozen=True)
class StepRecord(_Record):
    """What a step gave."""

    step: int = 0
    checksums: Json = field(default_factory=dict)
    """Of its batch, and of the parts of the state after it, by name."""
    context: Json = field(default_factory=dict)
    """Checksums of what a resume may change, and that may rightly change the step."""
    loss: str | None = None
    """As logged. It only helps to name a difference."""
    rounded: str = ""
    counted: str = ""
    measures: Json = field(default_factory=dict)
    """These three tell rounding from a change, as `run/closeness.py` describes."""


@dataclass(frozen=True)
class Verdict(_Record):
    """Whether a resume's first step came out as recorded. None until it is done, or unchecked."""

    _optional = ("close", "restore", "unchecked", "first", "others", "losses")

    step: int = 0
    same: bool | None = None
    close: bool = False
    """Whether it differs by no more than rounding."""
    restore: bool = False
    """Whether it was the restored state that differed, before the step."""
    unchecked: str | None = None
    """Why there is nothing to compare with."""
    first: str | None = None
    others: list[str] = field(default_factory=list)
    """What else differs, one part of each entry."""
    losses: list[str | None] = field(default_factory=list)
    """Then and now, if they differ."""

    @property
    def failed(self) -> bool:
        return self.same is False and not self.close


@dataclass(frozen=True)
class RunInfo(_Record):
    """run.json: what a run was started with, against which every later start is checked."""

    _optional = (
        *("plan", "origin", "surefoot", "environment", "extra", "options", "target"),
        *("failures", "data_by_epoch", "surplus_steps", "check", "jobs", "paused"),
        *("data_bits", "data_draws", "data_name", "failed", "accepted", "source", "edits"),
    )

    id: str = ""
    created: str = ""
    plan: int | None = None
    """The version of the order of samples."""
    settings: Json | None = None
    """What a resume may not change. None until a branch or an import is first started."""
    origin: Origin | None = None
    surefoot: str | None = None
    environment: Json = field(default_factory=dict)
    """What a resume may change, at the price of the same bits."""
    extra: Json | None = None
    export: Json | None = None
    options: Json = field(default_factory=dict)
    target: Json = field(default_factory=dict)
    failures: int = 0
    paused: bool = False
    """Whether the last start saved and stopped, which is no failure."""
    jobs: list[str] = field(default_factory=list)
    """The names of the job that began the run, whose restarts and requeues must resume it."""
    data_by_epoch: Json = field(default_factory=dict)
    """The data of a run that changes it, by the first epoch that had it."""
    surplus_steps: int = 0
    """What a branch's earlier steps add to its length, if they had another batch size."""
    check: Verdict | None = None
    """Of the latest resume, or of an earlier one that failed and has not passed since."""
    failed: list[int] = field(default_factory=list)
    """The steps whose checks failed, and have not passed since."""
    data_bits: str | None = None
    """The exact hash of data in memory, which only a resume at level 1 is held to."""
    data_draws: str | None = None
    """If the data has random numbers of its own, a hash of how they began at the latest start."""
    data_name: str | None = None
    """The script's variable that holds its data, as `run/steady_data.py` describes."""
    accepted: list[int] = field(default_factory=list)
    """The steps from which `surefoot accept` let the run go on under changed code or data."""
    source: Json = field(default_factory=dict)
    """The user's own code at the latest start: its folder, its commit and a hash of each file."""
    edits: list[Json] = field(default_factory=list)
    """The steps from which the run went on under edited files, each with their names."""

    @classmethod
    def new(cls, **known: Any) -> Self:
        created = datetime.now(UTC).isoformat(timespec="seconds")
        return cls(id=os.urandom(8).hex(), created=created, **known)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return replace(self, settings={**(self.settings or {}), **settings})

    def with_check(self, verdict: Verdict) -> Self:
        old, failed = self.check or Verdict(), set(self.failed)
        if verdict.failed:
            failed.add(verdict.step)
        elif verdict.same is not None or (old.restore and old.step == verdict.step):
            failed.discard(verdict.step)
        stands = old.failed and old.step in failed and not verdict.failed
        return replace(self, check=old if stands else verdict, failed=sorted(failed))

    def with_edit(self, step: int, files: list[str]) -> Self:
        """Of a start that goes on from a step, in place of any earlier start from there."""
        edits = [each for each in self.edits if each.get("step") != step]
        return replace(self, edits=[*edits, {"step": step, "files": files}] if files else edits)

    def edited_at(self, step: int) -> list[str]:
        return next((each["files"] for each in self.edits if each.get("step") == step), [])

    @property
    def caveat(self) -> str | None:
        """Why this is not simply the run that its command would give unbroken."""
        if failed := [step for step in self.failed if step - 1 not in self.accepted]:
            return f"failed its check at step {failed[-1]:,}"
        return f"accepted a change at step {self.accepted[-1]:,}" if self.accepted else None

    @property
    def effective_settings(self) -> Json:
        """Its settings or, until a branch is first started, those of its parent."""
        return self.settings or (self.origin.settings if self.origin else None) or {}

    def starts_at(self, step: int) -> bool:
        """Whether the checkpoint of this step was branched or imported."""
        return self.origin is not None and self.origin.step == step

    def data_in(self, epoch: int) -> Json | None:
        """The description of the data that the run had in an epoch."""
        earlier = [first for first in self.data_by_epoch if int(first) <= epoch]
        if earlier:
            return self.data_by_epoch[max(earlier, key=int)]
        return (self.settings or {}).get("data")


@dataclass(frozen=True)
class Place(_Record):
    """A place in the data: the batches and the samples that are done in an epoch."""

    epoch: int = 0
    batch: int = 0
    sample: int | None = None


@dataclass(frozen=True)
class BestSteps(_Record):
    key: str | None = None
    mode: str | None = None
    scores: list[list[Any]] = field(default_factory=list)
    """Pairs of a step and its score, best first."""
    retired: list[int] = field(default_factory=list)
    """Steps that were best by a metric that the run no longer names."""

    @property
    def steps(self) -> set[int]:
        return {step for step, _ in self.scores} | set(self.retired)


@dataclass(frozen=True)
class CheckpointRecord(_Record):
    """A manifest's "run": where the run stood when the checkpoint was saved."""

    _optional = ("reshaped", "kept", "token", "logged", "unnoted")

    finished: bool = False
    stopped: bool = False
    """Whether it ended itself before its target."""
    target: Json = field(default_factory=dict)
    metrics: Json = field(default_factory=dict)
    environment: Json = field(default_factory=dict)
    seconds: float = 0.0
    cursor: Place = Place(sample=0)
    best: BestSteps | None = None
    unbounded: list[str] = field(default_factory=list)
    """Tensors that were not finite from the start, such as masks, and so may stay that way."""
    info: RunInfo | None = None
    """A copy of run.json, in case that is lost."""
    reshaped: list[str] = field(default_factory=list)
    """Buffers that training has resized, made or dropped."""
    kept: list[int] = field(default_factory=list)
    """The steps up to this one whose checkpoints are kept for good."""
    token: str = ""
    """Names this save, for the record of the step after it."""
    logged: int = 0
    """The last step that had a line in the log."""
    unnoted: bool = False
    """Whether it was saved without notes of the objects that the loop had replaced."""

    @property
    def protected(self) -> set[int]:
        """The steps whose checkpoints stay, however old they are."""
        return {*self.kept, *(self.best.steps if self.best else ())}
