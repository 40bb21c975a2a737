"""From `--data` to utterances whose audio has been checked."""

import os
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import xxhash

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.pretrained import known_by
from surefoot.recipes.speech import kaldi
from surefoot.recipes.speech.audio import Clip, probe
from surefoot.recipes.speech.settings import Settings
from surefoot.recipes.speech.text import normalise

_AUDIO = (".wav", ".flac")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ARCHIVE = re.compile(r"\.ark:\d+$")


@dataclass(frozen=True, slots=True)
class Utterance:
    key: str
    clip: Clip
    text: str
    where: str


@dataclass(frozen=True)
class Corpus:
    """`digest` covers transcripts and audio, wherever they lie and however they are listed."""

    train: list[Utterance]
    valid: list[Utterance]
    test: list[Utterance]
    digest: str


def read_corpus(path: Path, settings: Settings) -> Corpus:
    """One list, split by the seed, or a folder with train, valid and test lists."""
    check, seed, skip = _checker(settings), settings.seed, settings.skip_bad_rows
    if scps := kaldi.find(path):
        listed = {
            split: [row for scp in paths for row in kaldi.read(scp, transcripts=True)]
            for split, paths in scps.items()
        }
        files.check_rows(
            (row for rows in listed.values() for row in rows), check, skip_bad_rows=skip
        )
        usable = {split: [row for row in rows if not row.problem] for split, rows in listed.items()}
        for split, rows in usable.items():
            if not rows:
                raise SurefootError(f"No row of {scps[split][0]} can be used. Fix it or remove it.")
        splits = files.make_splits(usable, seed=seed, digest="")
    else:
        columns = _columns(settings.source_column, settings.target_column, transcripts=True)
        splits = files.read_splits(path, columns, seed=seed, check=check, skip_bad_rows=skip)

    parts = [
        [row["utterance"] for row in rows] for rows in (splits.train, splits.valid, splits.test)
    ]
    digest = xxhash.xxh3_128()
    for part in parts:
        for each in part:
            clip = each.clip
            digest.update(f"{clip.checksum} {clip.start} {clip.stop} {each.text}\n".encode())
        digest.update(b"\n")
    return Corpus(parts[0], parts[1], parts[2], digest.hexdigest())


def read_input(
    path: Path, settings: Settings, *, source_column: str | int | None, skip_bad_rows: bool
) -> list[Utterance]:
    """What `predict` is given: a list, one recording, or a folder of recordings."""
    if scps := kaldi.find(path):
        scp_files = [scp for paths in scps.values() for scp in paths]
        rows = [row for scp in scp_files for row in kaldi.read(scp, transcripts=False)]
    elif path.is_dir() or path.suffix.lower() in _AUDIO:
        found = sorted(path.iterdir()) if path.is_dir() else [path]
        found = [each for each in found if each.suffix.lower() in _AUDIO and each.name[0] != "."]
        if not found:
            raise SurefootError(f"{path} holds no WAV or FLAC file. Give one, or a list of them.")
        rows = [
            files.Row(path, number, {"source": str(each.absolute())}, unit="recording")
            for number, each in enumerate(found, 1)
        ]
    else:
        key, source, target = _columns(source_column, None, transcripts=False)
        columns = [key, known_by(source, settings.source_column), target]
        rows = files.read_rows(path, columns, check=_checker(settings), skip_bad_rows=skip_bad_rows)
        return [row["utterance"] for row in rows]
    rows = files.check_rows(rows, _checker(settings), skip_bad_rows=skip_bad_rows)
    return [row["utterance"] for row in rows]


def _columns(
    source: str | int | None, target: str | int | None, *, transcripts: bool
) -> list[files.Column]:
    audio = ("audio", "audio_path", "wav", "wav_path", "path", "file", "file_name", "filename")
    text = ("text", "txt", "transcript", "transcription", "sentence")
    return [
        files.Column("key", ("id", "utt", "utt_id", "utterance_id"), required=False),
        files.Column("source", audio, override=source),
        files.Column("target", text, required=transcripts, override=target),
    ]


def _checker(settings: Settings) -> files.Check:
    """Gives a row its `utterance`, or says what is wrong with it."""
    probe_once = cache(probe)  # many segments share a recording

    def check(row: files.Row) -> str | None:
        try:
            clip = probe_once(_locate(row["source"].strip(), row.path.parent))
        except ValueError as error:
            return str(error)
        if span := row.values.get("span"):
            start, stop = (round(min(seconds * clip.rate, clip.stop)) for seconds in span)
            if start >= stop:
                return f"it starts at {span[0]:g} s, but the recording has {clip.seconds:g} s"
            clip = replace(clip, start=start, stop=stop)
        key = row.values.get("key") or Path(clip.path).stem
        text = normalise(row.values.get("target") or "", lowercase=settings.lowercase)
        row.values = {"utterance": Utterance(key, clip, text, row.where)}
        return None

    return check


def _locate(source: str, folder: Path) -> Path:
    """The file that a list names. Kaldi would run a command here, and FunASR fetch a URL."""
    if source.endswith("|"):
        raise ValueError("this is a command, which is never run; list the file that it makes")
    if _URL.match(source):
        raise ValueError("this is a URL, which is never fetched; download it and list the file")
    if _ARCHIVE.search(source):
        raise ValueError("this is a place in a Kaldi archive; list a WAV or FLAC file")
    # Kaldi's paths are relative to where its scripts run; Windows writes backslashes.
    for spelling in (source, source.replace("\\", "/")):
        for base in (folder, Path()):
            path = base / os.path.expanduser(spelling)
            if os.path.isfile(path):
                return path
    raise ValueError(f"there is no file {folder / source}")
