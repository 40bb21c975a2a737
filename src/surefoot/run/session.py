"""One start of a run, from taking the folder to leaving it. `Run` and `Trainer` both drive it.

with Session(...) as session:
    plan = session.plan(work)     # decide: a refusal is raised here, and nothing has changed
    session.open(plan)            # restore the state, or save it as step 0
    session.begin(plan)
    for batch in ...:             # from session.cursor, until session.finished
        session.begin_step(batch)
        ...                       # train
        session.advance()
        session.end_step(session.agree())
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import surefoot
from surefoot.checkpoint.manager import Checkpoint, CheckpointManager
from surefoot.checkpoint.retention import Best
from surefoot.checkpoint.writer import Unsound
from surefoot.convert import tokenizer
from surefoot.convert.pretrained import describe
from surefoot.convert.warm_start import WarmStart
from surefoot.data import PLAN_VERSION, Batch, Cursor, Purpose, Target, reseed
from surefoot.data.seeds import deterministic_kernels
from surefoot.errors import Stopped, SurefootError
from surefoot.folder import crashes
from surefoot.folder.clock import start_fields
from surefoot.folder.folder import RunFolder
from surefoot.folder.jobs import job_names
from surefoot.folder.records import CheckpointRecord, RunInfo
from surefoot.group import Topology
from surefoot.run import resume
from surefoot.run.drilled import DrillPause
from surefoot.run.heartbeat import Heartbeat
from surefoot.run.inbox import Inbox
from surefoot.run.log import RunLog
from surefoot.run.options import Options
from surefoot.run.place import place_in_data
from surefoot.run.progress import show_notices
from surefoot.run.proof import Proof
from surefoot.run.recovery import Recovery
from surefoot.run.replay import Replay, forbid_training
from surefoot.run.requests import NOTHING, TIME_LIMIT_STATUS, Requests
from surefoot.run.resume import Found, Plan, Refusal, Wanted, Work, plan_resume
from surefoot.run.save_schedule import SaveSchedule
from surefoot.run.settings import as_built, environment
from surefoot.run.step_end import StepEnd, decide
from surefoot.run.stopping import Stopping
from surefoot.run.survey import starts_over, survey
from surefoot.run.unsaved import Rebinding, Storability

log = logging.getLogger("surefoot")


class Session:
    """Every process makes the same calls. Its public fields are for reading."""

    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        entries: Mapping[str, Any],
        topology: Topology,
        *,
        seed: int,
        settings: Mapping[str, Any],
        conditions: Mapping[str, Any],
    ) -> None:
        """`settings` may not change on resume. `conditions` may, at the price of the same bits."""
        self.replay = Replay.asked_of(folder, topology.world)
        if self.replay is not None:
            folder, options = self.replay.folder, self.replay.quiet(options)
        self.inbox, self._drill = Inbox(folder, topology), DrillPause(folder)
        self.folder, self.options, self.topology, self.seed = folder, options, topology, seed
        self.step, self.cursor, self.finished = 0, Cursor(), False
        self.target = Target(None, None)
        self.log = RunLog(folder, writes=topology.writes)
        best = Best(options.goal, options.keep_best)
        self.checkpoints = CheckpointManager(folder, entries, topology, options.saving, best)
        self._world = world = topology.world
        state = self.checkpoints.state
        names = sorted(name for name in state.entries if not name.startswith("_"))
        self.info = self._new_run = replace(
            world.broadcast(RunInfo.new(plan=PLAN_VERSION, jobs=job_names())),
            settings={"state": names, "seed": seed, "config": options.config, **settings},
            surefoot=surefoot.__version__,
            environment={**environment(state, world.size, options.deterministic), **conditions},
            extra=options.extra,
            export=describe(entries.get("model")),
            options=options.as_json(),
        )
        self._proof = Proof(folder, state, topology, self.log, self.inbox, strict=options.strict)
        self._schedule = SaveSchedule(options.cadence, options.saving.keep_every)
        self._recovery = Recovery(folder, self.checkpoints, decides=topology.writes)
        self._stopping = Stopping(self.inbox, options.max_seconds, self._recovery.earlier_seconds)
        self._heartbeat = Heartbeat(options, topology, self.log)
        self._storability, self._rebinding = Storability(state), Rebinding({})
        self._created = time.time()
        self._asked = NOTHING
        self._batch: Batch | None = None
        self._announced = False
        self._warm_start: WarmStart | None = None
        self._undo = contextlib.ExitStack()

    # Starting

    def __enter__(self) -> "Session":
        """Take the folder, and look at what it holds."""
        show_notices()
        try:
            self._stopping.install()
            if self.options.deterministic:
                self._undo.enter_context(deterministic_kernels())
            size = self.checkpoints.expected_bytes()
            self._world.first(
                lambda: self.folder.claim(fresh=starts_over(self.folder, self.options))
            )
            self.inbox.read_amendments()
            keep = self.options.saving.keep
            self._found, self._checkpoint = survey(
                self.folder, self.checkpoints, self._world, keep=keep, size=size
            )
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def plan(self, work: Work | None = None) -> Plan:
        """Decide what this start is, or refuse it. `Run` asks again once it knows its work."""
        if work is not None:  # a stream's description may differ by process
            work = replace(work, data=self._world.broadcast(work.data))
        built = as_built(self.checkpoints.state, (self._found.info or self._new_run).id)
        wanted = Wanted(self._new_run.with_settings(built), work)
        with self.checkpoints.peek(self._checkpoint) as entries:
            plan = plan_resume(replace(self._found, entries=entries), wanted)
        mine = plan if isinstance(plan, Refusal) else None
        for refusal in filter(None, self._world.gather(mine)):
            raise refusal.kind(refusal.message)
        assert isinstance(plan, Plan)
        if self.replay is None and plan.action != "finished":
            forbid_training(self.folder)
        if plan.action == "start":  # under a new id, if it replaces a run that never trained
            built = as_built(self.checkpoints.state, plan.info.id)
            plan = replace(plan, info=plan.info.with_settings(built))
        return plan

    def open(self, plan: Plan) -> None:
        """Restore the checkpoint that the plan goes on from, or save the live state as step 0."""
        self._plan, self.info = plan, plan.info
        if plan.action == "start":
            self._found, self._checkpoint = Found(self.folder.location, room=self._found.room), None
            self.step, self.cursor = plan.step, plan.cursor
            self.checkpoints.start_over()
            self._write_info()
            self._save(block=True)
        else:
            assert self._checkpoint is not None
            mismatches = self.restore(self._checkpoint)
            record = self._checkpoint.manifest.record
            self._schedule.carry_on(record.seconds, plan.info.failures)
            self._move_to(plan.step, plan.cursor, record)
            self._proof.restored(plan, record, mismatches)
        reseed(self.seed, 0, 1, Purpose.BUILD)

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        if not self.info.starts_at(checkpoint.step):
            return self.checkpoints.restore(checkpoint)
        state, writes = self.checkpoints.state, self.topology.writes
        self._warm_start = self._warm_start or WarmStart(state, self.info, writes)
        return self.checkpoints.restore(checkpoint, self._warm_start)

    def depends_on(self, **values: Any) -> None:
        """Name JSON values that a resume may change, and that may rightly change a step."""
        self._proof.depends_on(**values)

    def watch(self, rebinding: Rebinding) -> None:
        """Warn, by the next save, if the user assigns to the mapping that held the entries."""
        self._rebinding = rebinding

    def _move_to(self, step: int, cursor: Cursor, record: CheckpointRecord) -> None:
        self.step, self.cursor, self.finished, self._asked = step, cursor, False, NOTHING
        self.log.recall(record.metrics)
        self._schedule.restart(step)

    def begin(self, plan: Plan) -> None:
        """Start the loop, or find that nothing is left to train."""
        plan = self._proof.begin(plan)
        assert plan.work is not None
        self._plan, self.info, self.target = plan, plan.info, plan.work.target
        self.cursor, self.finished = plan.cursor, plan.finished
        self.announce()
        if packed := self.options.tokenizer:
            self._world.first(lambda: tokenizer.store(self.folder, packed))
        for warning in plan.warnings:
            self.warn("%s", warning)
        if plan.action == "finished":
            self.say("%s is already finished, at step %d.", self.folder.location, self.step)
        else:
            self._write_info()
            if plan.finished and self.step > self.checkpoints.saved_step:  # it came from memory
                self._save(block=True)
            if plan.finished or plan.extends:
                self.checkpoints.amend(**self._standing())
                self.log.event(self.step, "finish" if plan.finished else "extend")
        if plan.finished:
            if self.info.starts_at(self.step):
                self.say(
                    "Nothing is left to train: steps and epochs count those before this run too."
                )
            self.checkpoints.prune()  # a kill may have come between the last commit and its tidying
            self._leave_loop()
            return
        if self.options.stop_at is not None and self.step >= self.options.stop_at:
            self._stop(TIME_LIMIT_STATUS)
        self._schedule.restart(self.step)
        self._schedule.count_from(self._recovery.saved_at)
        self._heartbeat.start(self.step, plan)

    def announce(self) -> None:
        """Once: cut the log back to the checkpoint, and say what kind of start this is."""
        if self._announced:
            return
        self._announced, plan = True, self._plan
        self.log.start_trackers(self.options.trackers, self.info)
        times = start_fields(self.folder, self._created)
        lost = self.log.rewind(self.step, expect_replay=plan.replays)
        self.inbox.open(reached=self.step + lost)
        if plan.action == "start":
            self.log.event(self.step, "start", **times)
        elif plan.action == "resume":
            reasons = list(plan.reasons)
            self.log.event(
                self.step,
                "resume",
                level=plan.level,
                reasons=reasons,
                lost_steps=lost,
                check=self._proof.check_status,
                **times,
            )
            self.say("Resuming %s from step %d.", self.folder.location, self.step)
            if plan.level == 2:
                self.warn(
                    "This resume keeps the samples and the state (level 2), but may not give the "
                    "same bits: %s.",
                    "; ".join(reasons),
                )

    def change_data(self, data: dict[str, Any]) -> None:
        """Record the data of the epoch that is about to begin, for a loop that changes it."""
        info = resume.with_data(self.info, self.cursor.epoch, self._world.broadcast(data))
        if info is not self.info:
            self.info = info
            self._write_info()

    def _write_info(self) -> None:
        self._world.first(lambda: self.folder.write_info(self.info.as_json()))

    def say(self, message: str, *values: object) -> None:
        if self.topology.writes:
            log.info(message, *values)

    def warn(self, message: str, *values: object) -> None:
        if self.topology.writes:
            log.warning(message, *values)

    # Stepping

    def begin_step(self, batch: Batch | None = None) -> None:
        """Seed the step that trains on `batch`."""
        self._batch = batch
        if self.step >= self._drill.step and self.checkpoints.saved_step:
            self.checkpoints.wait()
            self._drill.wait()
        if self.replay is not None:
            self.replay.begin_step(self.step + 1, batch, self.checkpoints.state)
        self._proof.begin_step(batch)
        reseed(self.seed, self.step, self.topology.batch.rank, Purpose.COMPUTE)

    def advance(self, steps: int = 1) -> None:
        """Count the step as taken, and its batch as trained on. A swarm takes 0 steps, or many."""
        self.step += steps
        if self._batch is not None:
            self.cursor = self._batch.after
            self.log.count_samples(self._batch.samples)
            self._heartbeat.count_tokens(self._batch.tokens)

    def request(self, **wishes: bool) -> None:
        """Ask, from any one process, for some of the `Requests` at the end of this step."""
        self._asked = replace(self._asked, **wishes)  # type: ignore[arg-type]

    def offer_score(self, step: int, score: object) -> None:
        """Have a step saved and kept if its score is among the best."""
        if self.checkpoints.best.offer(step, score):
            self.request(save_now=True)

    def agree(self) -> Requests:
        """What any process wants done at the end of this step."""
        self.keep_alive()
        mine, status = self._asked, self.exit_status()
        failed = self.checkpoints.save_failed
        due = mine.save_due or self._schedule.time_has_come(self.checkpoints.save_seconds)
        if status or failed or due:
            mine = replace(mine, exit_status=status, save_failed=failed, save_due=due)
        if self._recovery.copy_is_due():
            mine = replace(mine, copy_due=True)
        if asked := self.inbox.take(self.step):
            mine = replace(mine, keep=mine.keep or "save" in asked, amend="set" in asked)
        if (requests := mine.agreed(self._world)).amend:
            self.inbox.amend()
        return requests

    def exit_status(self) -> int:
        """Not 0 once a signal, the time limit or `surefoot stop` has come to this process."""
        return self._stopping.status()

    def keep_alive(self) -> None:
        """Tell the watchdog and the user that the run is getting on."""
        self._heartbeat.beat(self.step, self.cursor)

    def end_step(self, requests: Requests, hold: Callable[[bool], bool] | None = None) -> None:
        """Log the step, then save, stop or finish if it is time to.

        `hold(stopping)` may put off a save that is merely due.
        """
        step, batch, self._batch = self.step, self._batch, None
        if self.replay is not None:
            self.replay.end_step(self.log.pending)
        if verdict := self._proof.end_step(step):
            self.info = self.info.with_check(verdict)
            self._write_info()
            self._proof.tell(verdict)
        if status := self._stopping.put_off_status:
            self._stop(status)
        self.log.end_step(step)
        if requests.save_failed:
            self.checkpoints.wait()
        if requests.keep:
            self.request(keep=False)
            self.checkpoints.keep(step)
        end = decide(
            requests,
            at_target=self.target.reached(step, self.cursor),
            at_stop=self.options.stop_at is not None and step >= self.options.stop_at,
            kept=step in self.checkpoints.kept or self._schedule.is_permanent(step),
            scheduled=self._schedule.is_due(step, batch is not None and batch.last),
        )
        # Ever more rarely, so that it costs nothing.
        if not end.saves and (step - self._plan.step).bit_count() == 1:
            self._rebinding.warn()
            self._storability.warn()
        if end.finish:
            self._finish(requests)
            return
        if end.urgent:
            self._recovery.owe(step)
        if requests.copy_due:
            self._copy(saves=end.urgent or end.due)
        if end.saves and not end.urgent and hold is not None and hold(bool(end.exit_status)):
            self.request(save_due=True)
        elif end.saves:
            self._save_step(end, keep=requests.keep)

    def _save_step(self, end: StepEnd, *, keep: bool) -> None:
        if self.step > self.checkpoints.saved_step:
            self._save(block=bool(end.exit_status) or keep)
        if keep:
            self.inbox.saved("save", self.step)
        if end.exit_status and self._proof.wants_a_step:
            self._stopping.put_off(end.exit_status)
        elif end.exit_status:
            self._stop(end.exit_status)

    def _standing(self) -> dict[str, Any]:
        stopped = self.finished and not self.target.reached(self.step, self.cursor)
        return {"finished": self.finished, "stopped": stopped, "target": vars(self.target)}

    def _record(self) -> CheckpointRecord:
        return CheckpointRecord(
            **self._standing(),
            metrics=self.log.newest_as_json(),
            environment=self.info.environment | self._proof.conditions,
            seconds=round(self._schedule.trained_seconds, 3),
            info=self.info,
        )

    def _save(self, *, block: bool) -> None:
        began = time.perf_counter()
        self.log.flush()
        self.log.report_time(self.step)
        self._schedule.restart(self.step)
        self.request(save_now=False, save_due=False)
        self._proof.before_save()
        record = replace(self._record(), token=os.urandom(8).hex())
        self.checkpoints.save(self.step, self.cursor, record, block=block)
        self._proof.after_save(record)
        self._rebinding.warn()
        if self._announced:
            self.log.spend("save", time.perf_counter() - began)

    def _copy(self, *, saves: bool) -> None:
        began = time.perf_counter()
        self.log.flush()
        with self._recovery.copying(self.step):
            self.checkpoints.copy(self.step, self.cursor, self._record(), saves=saves)
        self.log.spend("save", time.perf_counter() - began)

    def roll_back(self, at_most: int, reason: str) -> None:
        """Go back to the newest sound checkpoint up to a step."""
        self._proof.roll_back()
        if status := self._stopping.put_off_status:
            self._stop(status)
        with contextlib.suppress(Unsound):
            self.checkpoints.wait()
        reached, origin, work = self.step, self.info.origin, self._plan.work
        self.log.drop_step()
        self.log.report_time(reached)
        # Not to a copy in memory, which no save has checked against the other replicas.
        checkpoint = self.checkpoints.newest_sound(at_most, copies=False)
        if missing := self.checkpoints.missing_references(checkpoint):
            raise SurefootError(resume.other_base(self.folder.location, missing).message)
        self.restore(checkpoint)
        cursor = checkpoint.cursor
        if origin and origin.step == checkpoint.step and work and work.data:
            cursor, _ = place_in_data(cursor, origin, work.data, work.steps_in)
        self._move_to(checkpoint.step, cursor, checkpoint.manifest.record)
        samples, self._batch = self._batch and self._batch.indices, None
        self.log.rewind(self.step, expect_replay=False)
        self.log.event(reached, "rollback", to=self.step, reason=reason, samples=samples)
        self.warn("Rolling back to step %d: %s", self.step, reason)

    # Leaving

    def _finish(self, requests: Requests) -> None:
        self.finished = True
        try:
            if self.step > self.checkpoints.saved_step:
                self._save(block=True)
            else:
                self.checkpoints.amend(**self._standing())
        except Exception:
            self.finished = False  # the folder does not say so
            raise
        self.log.event(self.step, "finish")
        if requests.keep:
            self.inbox.saved("save", self.step)
        self.inbox.saved("stop", self.step)
        self._leave_loop()
        if requests.exit_status > 128:
            raise Stopped(requests.exit_status)

    def _stop(self, status: int) -> None:
        self.checkpoints.wait()
        if self._stopping.put_off_status:
            self.step = self.checkpoints.saved_step
            self.log.drop_step()
        reason = self._stopping.reason(status)
        self.info = replace(self.info, paused=True)
        self._write_info()
        self.log.event(self.step, "stop", reason=reason)
        self.inbox.saved("stop", self.step)
        self._leave_loop()
        self.say("Saved step %d and stopped (%s). Run again to go on.", self.step, reason)
        raise Stopped(status)

    def _leave_loop(self) -> None:
        self._heartbeat.show(self.step, self.cursor, final=True)
        self._heartbeat.stop()
        if self.finished:
            self._stopping.uninstall()
            self._proof.finish()
        reseed(self.seed, self.step, 0, Purpose.BETWEEN)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.inbox.close()
        with contextlib.ExitStack() as stack:
            stack.push(self._undo)
            stack.callback(self._stopping.uninstall)
            stack.callback(self._heartbeat.stop)
            stack.callback(self._proof.close)
            if isinstance(error, KeyboardInterrupt):
                # The lock must outlive a save in progress, and the user must not have to.
                threading.Thread(target=self._release, args=(error,), daemon=True).start()
                return
            if isinstance(error, Exception) and self.replay is not None:
                self.replay.failed(error)
            self._release(error)
        if error is None and self._stopping.number:
            raise Stopped(128 + self._stopping.number)

    def _release(self, error: BaseException | None) -> None:
        try:
            try:
                self.log.flush(wait=error is None)
            finally:
                self.checkpoints.wait()
        except Exception as failure:
            if error is None:
                raise
            log.warning("The last writes to the run folder also failed: %s", failure)
        finally:
            failed = isinstance(error, Exception)
            if isinstance(error, Exception) and self._announced and not self.finished:
                samples = None if self._batch is None else self._batch.indices
                crashes.record(self.folder, self._world.rank, self.step, error, samples)
            self.log.close("failed" if failed else "finished" if self.finished else "stopped")
            if self.topology.writes:
                self.folder.release()
