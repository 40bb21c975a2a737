"""What any process wants done at the end of a step, and how all come to want the same."""

from dataclasses import astuple, dataclass

from surefoot.group import Group

TIME_LIMIT_STATUS = 75


@dataclass(frozen=True)
class Requests:
    exit_status: int = 0
    """Save and exit: 128 + a signal's number, or `TIME_LIMIT_STATUS`."""
    stop: bool = False
    """End the run here, as finished."""
    save_now: bool = False
    keep: bool = False
    """Save now, and keep that checkpoint for good."""
    save_due: bool = False
    """Save, though it may wait for a better moment."""
    save_failed: bool = False
    copy_due: bool = False
    """Copy the state to the supervisor's memory."""
    inspect: bool = False
    """Look for non-finite values in the state."""
    amend: bool = False
    """Take in what `surefoot set` asks for."""

    def agreed(self, group: Group) -> "Requests":
        """Everything that any process asks for."""
        if not group.any(self != NOTHING):
            return NOTHING
        status, *flags = group.max(astuple(self))
        return Requests(int(status), *map(bool, flags))


NOTHING = Requests()
