"""Kaldi's data folders: `wav.scp`, `text` and, for long recordings, `segments`."""

import math
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.files.folders import warn_of_unread


def find(path: Path) -> dict[str, list[Path]]:
    """Each split's `wav.scp` files, or {} if `path` is not in Kaldi's form."""
    if not path.is_dir():
        return {"train": [path]} if path.name.lower().endswith((".scp", ".scp.gz")) else {}
    if (path / "wav.scp").exists():
        return {"train": [path / "wav.scp"]}
    if not any(path.glob("*.scp")) and not any(path.glob("*/wav.scp")):
        return {}
    found = files.split_paths(path, {".scp"})
    if "train" not in found:
        raise SurefootError(
            f"{path} holds neither wav.scp nor train/wav.scp. Give the folder that does."
        )
    warn_of_unread(path, found, {".scp"})
    return {
        split: [each / "wav.scp" if each.is_dir() else each for each in paths]
        for split, paths in found.items()
    }


def read(scp: Path, *, transcripts: bool) -> list[files.Row]:
    """A row for each utterance, and one with a problem for each line that lacks its partner."""
    rows, bad = _keyed(scp, "source")
    segments = _beside(scp, "segments")
    if segments:
        recordings = rows
        rows, also_bad = _keyed(segments, "segment")
        bad += also_bad
        for row in rows.values():
            row.problem = row.problem or _cut(row, recordings)
    if not rows:
        raise SurefootError(f"{segments or scp} holds no rows. Check that it is the right file.")
    if transcripts:
        text = _beside(scp, "text")
        if text is None:
            raise SurefootError(
                f"{scp} has no file `text` beside it. Add one, with a key and a transcript a line."
            )
        targets, also_bad = _keyed(text, "target")
        bad += also_bad
        for key, row in rows.items():
            target = targets.pop(key, None)
            if target is None:
                row.problem = row.problem or f"{key} has no line in {text.name}"
            elif target.problem:
                rows[key] = target
            else:
                row.values["target"] = target["target"]
        for key, target in targets.items():
            target.problem = f"{key} has no line in {(segments or scp).name}"
            bad.append(target)
    return [*rows.values(), *bad]


def _keyed(path: Path, role: str) -> tuple[dict[str, files.Row], list[files.Row]]:
    """Lines of a key and the rest: the first with each key, and those that repeat one."""
    rows: dict[str, files.Row] = {}
    repeats = []
    for line, content in files.read_lines(path):
        key, *rest = content.split(maxsplit=1)
        row = files.Row(path, line, {"key": key, role: "".join(rest)})
        if key in rows:
            row.problem = f"{key} is already on line {rows[key].line}"
            repeats.append(row)
        else:
            row.problem = None if rest else f"nothing follows the key {key}"
            rows[key] = row
    return rows, repeats


def _cut(row: files.Row, recordings: dict[str, files.Row]) -> str | None:
    """Gives a line of `segments` its recording and times, or says why it cannot."""
    try:
        name, *times = row["segment"].split()
        start, stop = map(float, times)
    except ValueError:
        return "expected a key, a recording, and the start and end in seconds"
    if name not in recordings:
        return f"the recording {name} is not in wav.scp"
    stop = math.inf if stop == -1 else stop  # Kaldi's way to say "to the end"
    if not 0 <= start < stop:
        return f"it starts at {start:g} s and ends at {stop:g} s"
    recording = recordings[name]
    row.values |= {"source": recording["source"], "span": (start, stop), "by": recording.where}
    return recording.problem and f"{recording.where}: {recording.problem}"


def _beside(scp: Path, name: str) -> Path | None:
    """`text` for `wav.scp`, and `train_text.txt` for FunASR's `train_wav.scp`."""
    prefix = scp.name.removesuffix(".gz")[: -len(".scp")].removesuffix("wav")
    names = [start + name + end for start in (prefix, "") for end in ("", ".txt", ".gz")]
    return next((scp.with_name(each) for each in names if scp.with_name(each).is_file()), None)
