"""Whether a run finishes, saves or stops at the end of a step."""

from dataclasses import dataclass

from surefoot.run.requests import TIME_LIMIT_STATUS, Requests


@dataclass(frozen=True)
class StepEnd:
    finish: bool = False
    """Save, and end the run. The other fields are then unset."""
    urgent: bool = False
    """Save this very step."""
    due: bool = False
    """Save, though it may wait for a better moment."""
    exit_status: int = 0
    """If not 0: save, and exit with it."""

    @property
    def saves(self) -> bool:
        return self.finish or self.urgent or self.due or bool(self.exit_status)


def decide(
    requests: Requests, *, at_target: bool, at_stop: bool, kept: bool, scheduled: bool
) -> StepEnd:
    """`at_stop`: this start may take no more steps. `kept`: this step is to be kept for good."""
    if requests.stop or at_target:
        return StepEnd(finish=True)
    return StepEnd(
        urgent=requests.save_now or requests.keep or kept,
        due=requests.save_due or scheduled,
        exit_status=TIME_LIMIT_STATUS if at_stop else requests.exit_status,
    )
