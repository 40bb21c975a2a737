"""Training, validation and test rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import xxhash

from surefoot.errors import SurefootError
from surefoot.recipes.files.rows import Row, log


@dataclass(frozen=True)
class Splits:
    """Rows in file order. `digest` belongs in the run's config; `skipped` counts bad rows."""

    train: list[Row]
    valid: list[Row]
    test: list[Row]
    digest: str
    skipped: int = 0

    @property
    def rows(self) -> list[Row]:
        """The rows of all three."""
        return self.train + self.valid + self.test


def report_repeats(splits: Splits, key: str, noun: str) -> None:
    """Warn of held-out rows whose value for `key` is also that of a training row."""
    seen = {row[key] for row in splits.train}
    held_out = splits.valid + splits.test
    if repeats := [row for row in held_out if row[key] in seen]:
        log.warning(
            f"{len(repeats):,} of {len(held_out):,} held-out {noun} are also trained on, "
            f"which flatters the scores. The first is at {repeats[0].where}."
        )


def make_splits(
    given: Mapping[str, list[Row]],
    *,
    seed: int,
    digest: str,
    skipped: int = 0,
    valid_share: float = 0.1,
    test_share: float = 0.1,
) -> Splits:
    """Keep the `given` splits and cut each missing one from `train`, unless its share is 0."""
    train = given["train"]
    sizes = {
        split: max(1, round(share * len(train)))
        for split, share in (("test", test_share), ("valid", valid_share))
        if split not in given and share > 0
    }
    if sum(sizes.values()) >= len(train):
        raise SurefootError(
            f"{len(train)} usable training rows are too few to train on and to hold some out. "
            "Add rows, or give a folder with train, valid and test files."
        )
    parts = {"valid": [], "test": [], **given}
    if sizes:
        # A hash, because a resumed run needs the same split under any version of Python.
        order = sorted(
            range(len(train)), key=lambda i: xxhash.xxh3_64_intdigest(f"{seed}:{i}".encode())
        )
        for split, size in sizes.items():
            parts[split], order = [train[i] for i in sorted(order[:size])], order[size:]
            log.info("Holding out %d of %d rows as %s (seed %d).", size, len(train), split, seed)
        parts["train"] = [train[i] for i in sorted(order)]
    return Splits(parts["train"], parts["valid"], parts["test"], digest, skipped)
