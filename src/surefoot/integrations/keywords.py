"""The keywords that an integration adds to its framework's trainer."""

import os
from dataclasses import dataclass, replace
from typing import Any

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


class TakesKeywords:
    """Goes before a framework's trainer, which gets all the other arguments."""

    def __init__(
        self,
        *args: Any,
        folder: str | os.PathLike[str] | None = None,
        save_every: int | str | None = None,
        keep: int = 3,
        fresh: bool = False,
        strict: bool = False,
        **kwargs: Any,
    ) -> None:
        self._surefoot = Keywords(folder, save_every, keep, fresh, strict)
        super().__init__(*args, **kwargs)

    def _use_keywords(self) -> Keywords:
        """For one training. Only the first starts afresh."""
        keywords, self._surefoot = self._surefoot, replace(self._surefoot, fresh=False)
        return keywords
