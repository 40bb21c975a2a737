"""The checks of a session, in the order in which it makes them, and what follows from each finding.

`Checks.decide` is the one place where a finding stops a run, or is told to the user.
"""

import logging
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from surefoot.data import Batch
from surefoot.errors import TrainingError
from surefoot.findings import Finding, Kind
from surefoot.folder.amendments import Amendments
from surefoot.folder.folder import RunFolder
from surefoot.folder.records import CheckpointRecord, Verdict
from surefoot.group import Topology
from surefoot.run.lapses import Lapses, Rebinding, unstorable
from surefoot.run.log import RunLog
from surefoot.run.redo import StepCheck, finding_of
from surefoot.run.resume import Plan
from surefoot.run.settings import COMPILED_BY_HISTORY, VARYING_SHAPES, can_repeat
from surefoot.state.state import State

log = logging.getLogger("surefoot")

_WARNINGS = {Kind.INEXACT: RuntimeWarning, Kind.LAPSE: RuntimeWarning, Kind.MISTAKE: UserWarning}


class Checks:
    """Every process makes the same calls."""

    def __init__(
        self,
        folder: RunFolder,
        state: State,
        topology: Topology,
        run_log: RunLog,
        rebinding: Rebinding,
        *,
        strict: bool,
    ) -> None:
        self.conditions: dict[str, Any] = {}
        """What training has shown that keeps a resume from level 1."""
        self.inexact: list[str] = []
        """Why this start went on from something other than what was saved."""
        self.verdict: Verdict | None = None
        """On a resume's first step: at first, whether there is anything to compare it with."""
        self._folder, self._state, self._topology, self._log = folder, state, topology, run_log
        self._rebinding, self._strict = rebinding, strict
        self._redo = StepCheck(folder.step_records, state, topology.world)
        self._lapses = Lapses(state)
        self._told: set[Finding] = set()
        self._logged_losses: dict[int, Any] = {}
        self._steps = 0

    def decide(self, findings: Iterable[Finding]) -> None:
        """Stop the run, or else say once what was found."""
        for finding in findings:
            if finding.kind is Kind.INEXACT and self._strict:
                raise TrainingError(
                    f"{finding.message} With strict=True that stops the run, and nothing was "
                    "saved. Fix the cause, or go on anyway with strict=False."
                )
            if finding in self._told:
                continue
            self._told.add(finding)
            if finding.kind is Kind.INEXACT:
                self.inexact.append(finding.message.partition(". ")[0])
            if not (self._topology.writes or finding.local):
                continue
            if finding.kind is Kind.NOTE:
                log.warning("%s", finding.message)
            else:
                warnings.warn(finding.message, _WARNINGS[finding.kind], stacklevel=2)

    def depends_on(self, **values: Any) -> None:
        """Name JSON values that a resume may change, and that may rightly change a step."""
        self._redo.depends_on(**values)

    # Starting

    def restored(self, plan: Plan, record: CheckpointRecord) -> None:
        self.verdict = self._redo.after_restore(plan, record.token)

    def begin(self, plan: Plan) -> None:
        assert plan.work is not None
        if plan.action == "resume" and not plan.finished:
            self.decide(filter(None, [plan.work.seek(plan.cursor)]))
        if self.inexact and self._redo.recording:
            self._redo.cancel()  # an exact resume must not be compared with this one
        info = plan.info
        self.depends_on(settings=info.settings, target=info.target, best=info.options["best"])
        if info.environment.get("repeatable", True):  # a swarm steps optimizers of its own
            self._lapses.watch(first_start=plan.action == "start")

    def expect(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """These steps were logged before the restart, and should give the same losses again."""
        self._logged_losses = {line["step"]: line["loss"] for line in lines if "loss" in line}
        self._log.on_loss = self._compare_loss if self._logged_losses else None

    def _compare_loss(self, step: int, loss: Any) -> None:
        if (expected := self._logged_losses.pop(step, None)) in (None, loss):
            return
        self.expect(())
        self._log.event(step, "replay_mismatch", expected=expected, got=loss)
        message = (
            f"The replay of step {step} gave loss {loss!r}, which differs from the {expected!r} "
            "logged before the restart, so this resume is not bit for bit. Something that training "
            "changes is not in the saved state, the code has changed, or a kernel is not "
            "deterministic."
        )
        self.decide([Finding(Kind.LAPSE, message)])

    # Stepping

    def begin_step(self, batch: Batch | None) -> None:
        self._lapses.begin_step(batch)
        self._redo.begin_step(batch)

    def end_step(self, step: int, amendments: Amendments) -> Verdict | None:
        """A verdict is for the caller to store, and then to pass to `conclude`."""
        verdict = None
        if self._redo.watching:
            began = time.perf_counter()
            self.depends_on(amendments=amendments.up_to(step).as_json())
            verdict = self._redo.end_step(
                step, self._log.value("loss"), updated=self._lapses.updated
            )
            self._log.spend("save", time.perf_counter() - began)
        self._lapses.end_step(logged=bool(self._log.pending))
        self.decide(self._lapses.found())
        self._steps += 1
        return verdict

    def conclude(self, verdict: Verdict) -> None:
        if verdict.same is not None:
            fields = {key: value for key, value in verdict.as_json().items() if key != "step"}
            self._log.event(verdict.step, "check", **fields)
        if verdict.same is False:
            self.expect(())
            self.decide([finding_of(verdict)])

    def between_saves(self) -> None:
        """It looks ever more rarely, so that it costs nothing."""
        if self._steps.bit_count() == 1:
            self.decide([*self._rebinding.found(), *unstorable(self._state)])

    # Saving

    def before_save(self) -> None:
        self.decide(self._rebinding.found())
        if not self.conditions and self._topology.world.any(self._lapses.shapes_vary()):
            self.conditions = {VARYING_SHAPES: True}
            message = f"A resume may not give the same bits: {COMPILED_BY_HISTORY}."
            self.decide([Finding(Kind.NOTE, message)])

    def after_save(self, record: CheckpointRecord) -> None:
        if can_repeat(record.environment):
            self._redo.after_save(record.token)

    @property
    def wants_a_step(self) -> bool:
        """Whether a stop should wait for the record of the step after its save."""
        return self._strict and self._redo.watching

    def roll_back(self) -> None:
        self._redo.cancel()
        self.expect(())

    # Leaving

    def finish(self) -> None:
        self._lapses.finish()
        self._topology.world.first(self._folder.step_records.clear)

    def close(self) -> None:
        self._lapses.close()
        self.decide(self._lapses.found())
