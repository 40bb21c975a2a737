"""The names inside a run folder."""

import re

INFO = "run.json"
STAGES = "stages.json"
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
CHECKS = "checks.json"
TOKENIZER = "tokenizer.zip"
MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"
ASIDE = "aside"
PREVIOUS = "previous"
LOCK = ".surefoot-lock"
LEASE = ".surefoot-lease"
TEMPORARY = ".surefoot-tmp-"

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})")
_ASIDE = re.compile(r"step-([0-9]{8,19})-([a-z]+)(?:-([0-9]+))?")
_PLAIN = re.compile(r"\w[\w.+=@-]{0,199}", re.ASCII)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_path(step: int) -> str:
    return f"{CHECKPOINTS}/{step_name(step)}"


def parse_step(name: str) -> int | None:
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def parse_aside(name: str) -> tuple[int, str] | None:
    """The step and the reason in the name of a checkpoint that was set aside."""
    match = _ASIDE.fullmatch(name)
    return (int(match[1]), match[2]) if match else None


def is_plain_name(name: object) -> bool:
    """Whether a name read from a file can only mean an entry of the folder it is joined to."""
    return isinstance(name, str) and _PLAIN.fullmatch(name) is not None
