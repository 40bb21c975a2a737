"""The keywords that an integration adds to its framework's trainer."""

import os
from dataclasses import dataclass

from surefoot.folder.folder import RunFolder
from surefoot.run.options import Options, parse_options


@dataclass(frozen=True)
class Keywords:
    folder: str | os.PathLike[str] | None
    save_every: int | str | None
    """None: every ten minutes, and whenever the framework writes a checkpoint of its own."""
    keep: int
    fresh: bool
    strict: bool

    def __post_init__(self) -> None:
        self.options()  # so that a bad value is refused when the trainer is built

    def run_folder(self, output: str | os.PathLike[str]) -> RunFolder:
        """`output` is the framework's own output folder."""
        return RunFolder(os.path.join(output, "surefoot") if self.folder is None else self.folder)

    def options(self, seed: int | None = None, tokenizer: object = None) -> Options:
        return parse_options(
            seed=seed,
            save_every="10min" if self.save_every is None else self.save_every,
            tokenizer=tokenizer,
            keep=self.keep,
            fresh=self.fresh,
            strict=self.strict,
            # The framework has its own settings for the rest.
            keep_best=1,
            keep_every=None,
            best=None,
            config=None,
            extra=None,
            frozen="share",
            background_save=True,
            max_time=None,
            watchdog=None,
            trackers=(),
            progress=False,
            deterministic=False,
        )
