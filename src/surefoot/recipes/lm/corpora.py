"""Samples from the folders that `surefoot tokenize` wrote: one, or a mix."""

from collections.abc import Mapping
from pathlib import Path

import xxhash
from torch.utils.data import ConcatDataset, Subset

import surefoot
from surefoot.errors import nearest
from surefoot.recipes import files
from surefoot.recipes.files.folders import SPLIT_WORDS, entries, warn_of_unread
from surefoot.recipes.lm.data import Data, Objective, Sample
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Tokenizer

Corpora = dict[str, dict[str, Path]]
"""The token folders of each split, by name."""


class _Windows(surefoot.Tokens):
    def __init__(self, folder: Path, objective: Objective, *, training: bool) -> None:
        super().__init__(folder, objective.window)
        self._objective, self._training = objective, training
        self.tokens_per_sample = objective.context

    def __getitem__(self, index: int) -> Sample:
        window = super().__getitem__(index).numpy()
        return self._objective.sample(window, None if self._training else index)


def find(path: Path | None, mix: Mapping[str, float] | None) -> Corpora:
    """Empty if `path` is text."""
    found = _splits(path, mix) if path and path.is_dir() else {"train": {}}
    if mix is None:
        return found if found["train"] else {}
    if not found["train"]:
        raise surefoot.SurefootError(
            "mix needs --data: a folder that holds the folders which `surefoot tokenize` wrote."
        )
    if unknown := [name for name in mix if name not in found["train"]]:
        raise surefoot.SurefootError(
            f"{path} holds no token folder {unknown[0]!r}. {nearest(unknown[0], found['train'])}"
        )
    return found | {"train": {name: found["train"][name] for name in sorted(mix)}}


def _splits(path: Path, mix: Mapping[str, float] | None) -> Corpora:
    everything = _under(path)
    splits = {} if mix else files.split_paths(path, ())
    if "train" not in splits:
        # Here a name such as `test_logs` is a source, and so is any that the mix names.
        splits = {}
        for folder in entries(path, ()):
            split = SPLIT_WORDS.get(folder.name.lower())
            if split in ("train", "valid", "test") and folder.name not in (mix or ()):
                splits.setdefault(split, []).append(folder)
    found = {split: _under(*folders) for split, folders in splits.items()}
    taken = {folder for folders in splits.values() for folder in folders}
    rest = {name: folder for name, folder in everything.items() if folder not in taken}
    if "train" not in found:
        return {"train": rest, **found}
    if found["train"]:
        warn_of_unread(path, splits, (), rest.values())
    return found


def _under(*folders: Path) -> dict[str, Path]:
    """These folders, or those directly in them, as far as they hold tokens."""
    found = []
    for folder in folders:
        own = folder / "tokens.json"
        found += [own] if own.is_file() else sorted(folder.glob("*/tokens.json"))
    return {manifest.parent.name: manifest.parent for manifest in found}


def tokenizer_folder(corpora: Corpora) -> Path:
    return surefoot.Tokens(next(iter(corpora["train"].values())), 1).tokenizer_folder


def load(corpora: Corpora, tokenizer: Tokenizer, settings: Settings) -> Data:
    objective = Objective(tokenizer, settings)

    def opened(split: str, *, training: bool = False) -> list[_Windows]:
        folders = corpora.get(split, {}).values()
        return [_Windows(folder, objective, training=training) for folder in folders]

    sources, valid, test = opened("train", training=True), opened("valid"), opened("test")
    everything = [*sources, *valid, *test]
    for each in everything:
        if each.tokenizer_hash != tokenizer.hash:
            raise surefoot.SurefootError(
                f"{each.folder} was written with another tokenizer than this run's "
                f"({tokenizer.name}), so its ids mean other things. Tokenise it with that one."
            )
    mix = settings.mix or dict(zip(corpora["train"], map(len, sources), strict=True))
    weights = [mix[name] for name in corpora["train"]]

    train: list[_Windows | Subset] = list(sources)
    held_out: list[_Windows | Subset] = list(valid)
    for number, whole in enumerate([] if valid else opened("train")):
        if len(whole) < 2:
            raise surefoot.SurefootError(
                f"{whole.folder} is too short: it leaves no validation text. Add more."
            )
        wanted = round(settings.valid_tokens * weights[number] / sum(weights) / whole.length)
        cut = len(whole) - max(1, min(wanted, len(whole) // 10))
        train[number] = Subset(sources[number], range(cut))
        held_out.append(Subset(whole, range(cut, len(whole))))
    last = valid[0] if valid else sources[0]
    return Data(
        surefoot.Mix(train, weights if settings.mix else None) if len(train) > 1 else train[0],
        ConcatDataset(held_out),
        ConcatDataset(test) if test else None,
        xxhash.xxh3_128_hexdigest(" ".join(each.hash for each in everything).encode()),
        surefoot.Tokens(last.folder, last.length)[-1][: settings.context // 2].tolist(),
    )
