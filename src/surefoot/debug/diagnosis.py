"""Where two copies of a run part ways, and the likely cause."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.debug import runs
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest

_NOTES = "_notes"  # the entry in which another framework keeps clock times and paths


@dataclass(frozen=True)
class Parting:
    """The first checkpoint that differs, and the last before it that agrees."""

    step: int
    agreed: int | None
    names: list[str]


@dataclass(frozen=True)
class LogParting:
    step: int
    key: str
    values: tuple[Any, Any]


def differences(one: Path, other: Path, step: int) -> list[str]:
    """What differs in two runs' checkpoints of a step: the model's tensors first, values last."""
    from surefoot.state.digest import Mark, diff  # which needs torch

    left, right = _digests(RunFolder(one), step), _digests(RunFolder(other), step)
    found: dict[str, tuple[bool, bool]] = {}
    for rank, (old, new) in enumerate(zip(left, right, strict=False)):
        for name in diff(old, new):
            order = not isinstance(old.get(name), Mark), not name.startswith("model/")
            found.setdefault(f"rank {rank}/{name}" if rank and name not in found else name, order)
    return sorted(found, key=found.__getitem__)


def _digests(folder: RunFolder, step: int) -> Iterator[dict[str, Any]]:
    """Of what each process would restore. The manifest has the checksums, so nothing is read."""
    from surefoot.checkpoint.disk import open_entries, process_count
    from surefoot.state.digest import digest

    manifest = folder.manifest(step)
    for rank in range(process_count(manifest)):
        with open_entries(folder, manifest, rank=rank) as entries:
            yield digest({name: value for name, value in entries.items() if name != _NOTES})


def first_parting(one: Path, other: Path) -> Parting | None:
    """Compares the steps that both have kept."""
    left, right = RunFolder(one), RunFolder(other)
    agreed = None
    for step in sorted(set(left.steps()) & set(right.steps())):
        if names := differences(one, other, step):
            return Parting(step, agreed, names)
        agreed = step
    return None


def log_partings(one: Path, other: Path, ignored: Collection[str] = ()) -> list[LogParting]:
    """For each logged key that differs, its first step that does; the earliest first."""
    found: dict[str, LogParting] = {}
    for (step, left), (other_step, right) in zip(_logged(one), _logged(other), strict=False):
        if step != other_step:
            break
        for key in {**left, **right}:
            if left.get(key) != right.get(key) and key not in ignored:
                found.setdefault(key, LogParting(step, key, (left.get(key), right.get(key))))
    return list(found.values())


def _logged(folder: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for step, lines in itertools.groupby(RunFolder(folder).metrics.read(), lambda r: r["step"]):
        yield step, {key: value for line in lines for key, value in line.items()}


def differ(one: Path, other: Path) -> bool:
    """Whether two runs end on other bits, or had another loss on the way."""
    left, right = runs.newest(one), runs.newest(other)
    if left is None or right is None:
        return True
    if left.step != right.step or differences(one, other, left.step):
        return True
    # A run that converges fully can lose state and still come to rest at the same point.
    return any(each.key == "loss" for each in log_partings(one, other))


def diagnose(straight: Path, again: Path, killed: Path) -> list[str]:
    """`again` is a second uninterrupted run, with a checkpoint wherever `killed` has one."""
    final = runs.newest(straight)
    assert final is not None
    if runs.newest(killed) is None or runs.newest(again) is None:
        return ["This run was made by the uninterrupted command, and not by a later one."]
    repeats = not differ(straight, again)
    parting = first_parting(again, killed)
    # What differs between two equal runs, such as a logged time, says nothing about the kills.
    noise = {each.key for each in log_partings(straight, again)} if repeats else set()
    logs = log_partings(again, killed, noise)
    logged = next((each for each in logs if each.key == "loss" or repeats), None)

    lines, step = [], final.step if parting is None else parting.step
    if logged is not None and logged.step <= step:
        step, (expected, found) = logged.step, logged.values
        lines.append(f"First step that differs: {step} ({logged.key} is {found}, not {expected}).")
    elif parting is not None:
        lines.append(f"First step that differs: {_window(parting)}.")
    else:
        lines.append(f"The runs do not end alike; the first ended at step {final.step}.")
    if parting is not None:
        more = f", and {len(parting.names) - 1} more" if len(parting.names) > 1 else ""
        kind = "tensor" if parting.names[0] in final.tensors else "value"
        where = f"in the checkpoint of step {parting.step}"
        lines.append(f"First {kind} that differs: {parting.names[0]}{more}, {where}.")
    return [*lines, f"Likely cause: {_cause(step, repeats, killed, final)}"]


def _window(parting: Parting) -> str:
    if parting.agreed is None or parting.agreed + 1 == parting.step:
        return str(parting.step)
    return f"between {parting.agreed + 1} and {parting.step} (--save-every 1 finds which)"


def _cause(step: int, repeats: bool, killed: Path, final: Manifest) -> str:
    if step == 0:
        return (
            "this run begins after the first, from weights that are not seeded. Give it seed=, "
            "and call torch.manual_seed before its model is built."
        )
    if not repeats:
        return (
            "not the kills, as two uninterrupted runs differ too. Look for data, or a copy of the "
            "initial weights, made before the run without a seed and not in state=; a generator "
            "of your own; the clock; the order of a set; or, on a GPU, use deterministic=True."
        )
    resumes = [event for event in runs.events(killed, "resume") if event["step"] < step]
    if resumes and resumes[-1].get("level", 1) > 1:
        reasons = "; ".join(resumes[-1].get("reasons", ()))
        return f"the resume from step {resumes[-1]['step']} could not keep the bits: {reasons}."
    since = f"the resume from step {resumes[-1]['step']}" if resumes else "a resume"
    return (
        f"state that is not registered, and so was lost in {since}: a moving average (EMA), a "
        "counter, a scheduler, a generator or a cache. Add it to state=, which now holds: "
        f"{', '.join(_entries(final))}."
    )


def _entries(manifest: Manifest) -> list[str]:
    return [name for name in manifest.state["entries"] if not name.startswith("_")]
