"""What a tracker's process is told, and what it asks of each tool."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

Ending = Literal["finished", "stopped", "failed"]

# The training process writes these to the follower's input, a line each: REWIND, or an Ending.
REWIND = "rewind"
# The follower starts a line of output with one of these when it is meant for the user.
NOTICE = "surefoot-notice: "
FAILURE = "surefoot-failure: "
# And it writes this line each time the tool has taken a full chunk of a backlog.
PROGRESS = "surefoot-progress"


class Line(NamedTuple):
    """One line of metrics.jsonl. A value is None where it was not finite."""

    step: int
    values: dict[str, float | None]


@dataclass(frozen=True)
class Order:
    """Everything that a follower needs, as JSON. `home` is where its files go by default."""

    tracker: str
    options: dict[str, str]
    metrics: str
    home: str
    run_id: str
    run_name: str
    settings: dict[str, Any]


class Sink(Protocol):
    """One tool. It keeps no record of its own of what it sent: it asks the tool."""

    def resume(self, history: Iterable[list[Line]]) -> None:
        """Bring the tool in line with the whole log so far. May be cut short and called again."""

    def write(self, lines: list[Line]) -> None:
        """Add the lines that follow."""

    def close(self, ending: Ending) -> None:
        """Flush, and tell the tool how the run ended."""
