"""Which files `--data` stands for, and their hash."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import xxhash

from surefoot.errors import SurefootError
from surefoot.recipes.files.columns import listed
from surefoot.recipes.files.decode import COMPRESSIONS
from surefoot.recipes.files.rows import log

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    ".json": "json",
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".fasta", ".fa", ".faa", ".fas", ".fsa"], "fasta"),
    **dict.fromkeys([".smi", ".smiles", ".ism"], "smi"),
    **dict.fromkeys([".sdf", ".sd"], "sdf"),
    **dict.fromkeys([".txt", ".text"], "text"),
}
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "devel", "development"], "valid"),
    **dict.fromkeys(["test", "testing", "tst"], "test"),
    "eval": "eval",
}
# Numbers that mark folds or versions, not shards. Joined, folds would train on every test row.
_NUMBERS = re.compile(r"((?:fold|(?<![a-z])(?:cv|split|seed|rep|version|v))[-_ ]?\d+)|\d+", re.I)
_UNREAD = {".xlsx", ".xls", ".ods", ".zip", ".pkl", ".arrow"}
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|dataset_(info|infos|dict))(\..*)?")


def suffix(path: Path) -> str:
    """The extension in lower case, before that of any compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()


def entries(folder: Path, suffixes: Collection[str] = FORMATS) -> list[Path]:
    """A folder's sub-folders and data files by name, without hidden files and notes."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise SurefootError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return [
        path
        for path in paths
        if not path.name.startswith((".", "~$", "__"))
        and not _NOTES.fullmatch(path.name.lower())
        and (path.is_dir() or suffix(path) in suffixes)
    ]


def split_paths(folder: str | Path, suffixes: Collection[str] = FORMATS) -> dict[str, list[Path]]:
    """The files, or else sub-folders, named after `train`, `valid` and `test`; absent if none.

    A split has several paths only when it is in numbered shards.
    """
    found: dict[str, list[Path]] = {}
    for path in entries(Path(folder).expanduser(), suffixes):
        if split := _split_named(path):
            found.setdefault(split, []).append(path)
    if evals := found.pop("eval", None):
        # Beside a validation set, "eval" is the test set, as in speech corpora.
        found.setdefault("test" if "valid" in found else "valid", evals)
    for split, paths in found.items():
        found[split] = one_set([path for path in paths if path.is_file()] or paths, split)
    return {split: found[split] for split in ("train", "valid", "test") if split in found}


def warn_of_unread(
    folder: Path,
    splits: dict[str, list[Path]],
    suffixes: Collection[str],
    others: Iterable[Path] = (),
) -> None:
    """Name what `splits` leave out: `eval` beside `valid` and `test`, and any of `others`."""
    used = {path for paths in splits.values() for path in paths}
    evals = {path for path in entries(folder, suffixes) if _split_named(path) == "eval"}
    # Beside an eval.csv that is read, a folder eval/ holds what its rows refer to.
    spare = evals if used.isdisjoint(evals) else set()
    if names := [path.name for path in sorted(spare.union(others) - used)]:
        log.warning("%s has a train split, so these are not read: %s.", folder, listed(names))


def _split_named(path: Path) -> str | None:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower())
    splits = {SPLIT_WORDS.get(word.removesuffix("set")) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def one_set(paths: list[Path], split: str) -> list[Path]:
    """`paths`, if they are one file or the numbered shards of one."""
    if len({_NUMBERS.sub(r"\1#", path.name) for path in paths}) > 1:
        raise SurefootError(
            f"{paths[0].parent}: {listed([path.name for path in paths])} could each be the {split} "
            "data. Give one file, or a folder with one file each named train, valid and test."
        )
    return paths


def data_files(path: Path) -> dict[str, list[Path]]:
    """The files of each split. A lone file, or a folder's only data file, is all `train`."""
    if not path.is_dir():
        return {"train": [path]}
    found = split_paths(path)
    for file in entries(path, _UNREAD):
        if found and file.is_file() and (split := _split_named(file)) and split not in found:
            raise SurefootError(
                f"{file} is in a format that is not read. Unpack it, save it as CSV, or move it "
                f"away if it is not the {split} data."
            )
    found = found or {"train": [path]}
    if "train" not in found:
        names = listed([file.name for paths in found.values() for file in paths])
        raise SurefootError(
            f"{path} holds {names} but no train file. Add one, or give a single file to be split."
        )
    warn_of_unread(path, found, FORMATS)
    return {split: [f for p in paths for f in _files(p, split)] for split, paths in found.items()}


def _files(path: Path, split: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [entry for entry in entries(path) if not entry.is_dir()]
    if not files:
        raise SurefootError(
            f"{path} holds no data file. Expected a file such as train.csv, ending in one of "
            f"{' '.join(FORMATS)}, with or without .gz."
        )
    return one_set(files, split)


def digest(paths: Iterable[str | Path]) -> str:
    """A hash of the files' bytes, in order. Their names and places do not count."""
    total = xxhash.xxh3_128()
    for path in paths:
        one = xxhash.xxh3_128()
        try:
            with open(path, "rb") as file:
                while chunk := file.read(2**20):
                    one.update(chunk)
        except OSError as error:
            raise SurefootError(f"Cannot read {path}: {error.strerror}.") from None
        total.update(one.digest())
    return total.hexdigest()


def splits_digest(files: dict[str, list[Path]]) -> str:
    """As `digest`, but it also changes when a file moves to another split."""
    parts = [f"{split}:{digest(paths)}" for split, paths in files.items()]
    return xxhash.xxh3_128_hexdigest(" ".join(parts).encode())
