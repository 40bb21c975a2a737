"""Where a step lies in the whole run, and so how long each phase's schedule is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot.data import Cursor, StepsIn, Target
from surefoot.folder.amendments import Amendment
from surefoot.run.resume import Plan, cannot_extend
from surefoot.state.tree import materialise
from surefoot.trainer.loss import Info
from surefoot.trainer.phases import BuiltPhase, choose
from surefoot.trainer.schedules import Shaped


class Timeline:
    def __init__(
        self,
        phases: Sequence[BuiltPhase],
        target: Target,
        steps_in: StepsIn,
        cooldown: Amendment | None,
    ) -> None:
        self.target = target if cooldown is None else Target(cooldown.steps[-1], None)
        """Where the run ends. A cool-down moves that, and not the schedules or the phases."""
        self._cooldown = cooldown
        self._phases, self._target, self._steps_in = phases, target, steps_in
        self._named = [(p, p.scheduler) for p in phases if isinstance(p.scheduler, Shaped)]
        self._shares: dict[Any, Counter[str]] = {}

    def total(self, plan: Plan) -> int | None:
        """The steps that schedules and `Info.progress` span."""
        if self._cooldown is None:
            return plan.total_steps
        asked = self._target.total_steps(self._steps_in, plan.info.surplus_steps)
        return self._cooldown.total or asked

    def info(self, step: int, epoch: int, number: int, total: int | None) -> Info:
        """For the batch of a number in an epoch, as if the first phase took it."""
        steps = self._steps_in(epoch) if number else None
        within = number / steps if steps else 0.0
        progress = step / total if total else epoch / (self._target.epochs or 1)
        return Info(step, epoch, min(progress, 1.0), within, self._phases[0].name, True)

    def objection(self, plan: Plan, saved: Mapping[str, Any]) -> str | None:
        """Why the schedules cannot follow a plan. It looks at saved values, and loads none."""
        saved = {} if plan.action == "start" else saved
        for phase, schedule in self._named:
            if schedule.shape.needs_total:
                state = saved.get(f"scheduler{phase.suffix}")
                state = state if isinstance(state, dict) else {}
                steps = self._steps_of(phase, plan, plan.step, plan.cursor, state.get("count", 0))
                before = None if plan.retunes(plan.step) else state.get("total")
                if objection := schedule.shape.objection(steps, before):
                    return objection
                length = schedule.shape.length(steps, before) or 0
                last = self._cooldown.steps[-1] if self._cooldown and len(self._phases) == 1 else 0
                if last > length and not schedule.shape.factor(last - 1, length):
                    return (
                        f"The {schedule.shape.name} schedule reaches a rate of 0 after {length} "
                        f"steps, and the cool-down lasts until step {last}. Make a branch with a "
                        'shorter one, or train this one with scheduler="constant".'
                    )
        if plan.extends and not plan.retunes(plan.step):
            # A named schedule knows where it ends. Of the user's own, only the rate can be seen.
            cursor = plan.cursor
            info = self.info(plan.step, cursor.epoch, cursor.batch, self.total(plan))
            phase = choose(self._phases, info)
            if not isinstance(phase.scheduler, Shaped | ReduceLROnPlateau | None):
                groups = materialise(saved[f"optimizer{phase.suffix}"]["param_groups"])
                if not any(group["lr"] for group in groups):
                    return cannot_extend("its scheduler", plan.step)
        return None

    def set_schedules(self, plan: Plan, step: int, cursor: Cursor, *, afresh: bool) -> list[str]:
        """Give each named schedule its length, and return warnings.

        Unless `afresh`, a schedule keeps the length that it has.
        """
        warnings = []
        for phase, schedule in self._named:
            needed = schedule.shape.needs_total
            steps = self._steps_of(phase, plan, step, cursor, schedule.count) if needed else None
            warnings.append(schedule.set_length(steps, afresh=afresh))
        return list(filter(None, warnings))

    def _steps_of(
        self, phase: BuiltPhase, plan: Plan, step: int, cursor: Cursor, taken: int
    ) -> int | None:
        """How many steps of the run are a phase's, if it has `taken` so many by `step`."""
        total = self.total(plan)
        if total is None or len(self._phases) == 1:
            return total
        # The steps before a branch or an import may have been shared out in another way.
        if plan.info.origin is None:
            step, cursor, taken = 0, Cursor(), 0
        span = (step, cursor.epoch, cursor.batch, total)
        if span not in self._shares:
            self._shares[span] = Counter(choose(self._phases, i).name for i in self._infos(*span))
        return taken + self._shares[span][phase.name]

    def _infos(self, first: int, epoch: int, number: int, total: int) -> Iterator[Info]:
        for step in range(first, total):
            yield self.info(step, epoch, number, total)
            number += 1
            if number == self._steps_in(epoch):
                epoch, number = epoch + 1, 0
