"""What a check found. Checks only look: `run/checks.py` decides what follows."""

from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    INEXACT = auto()
    """This run is no longer what an unbroken one would be. Every process finds it together."""
    LAPSE = auto()
    """The script gives a wrong result, now or after a resume."""
    DOUBT = auto()
    """A sign of either, which a sound program can give too."""
    MISTAKE = auto()
    """The weights are right, but the script does not do what its author most likely means."""
    NOTE = auto()
    """The result is right, and the user may want to know how it came about."""


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    """What is wrong, and how to mend it."""
    local: bool = False
    """Whether other processes may not have found it, so that this one must speak."""
