"""How large one file may be. Data is held in memory, so these are checked before it is parsed."""

from pathlib import Path

from surefoot.errors import SurefootError

MAX_BYTES = 2**30
MAX_ROWS = 10_000_000

_ADVICE = "Recipes hold their data in memory: use a sample, or give Trainer a stream of your own."


def check_bytes(path: Path, size: int) -> None:
    """Refuse a file that holds `size` bytes or more once unpacked, if that is too many."""
    if size > MAX_BYTES:
        raise SurefootError(
            f"{path} holds more than the limit of {MAX_BYTES / 2**20:,.0f} MiB, unpacked. {_ADVICE}"
        )


def check_row_count(path: Path, count: int) -> None:
    """Refuse a file of too many lines or records."""
    if count > MAX_ROWS:
        raise SurefootError(
            f"{path} holds more than the limit of {MAX_ROWS:,} lines or records. {_ADVICE}"
        )
