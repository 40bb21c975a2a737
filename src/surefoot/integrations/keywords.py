"""The keywords that an integration adds to its framework's trainer."""

import os
from dataclasses import dataclass, replace
from typing import Any

from surefoot.folder.folder import RunFolder
from surefoot.run.options import Options

DEFAULT_FOLDER = "surefoot"


@dataclass(frozen=True)
class Keywords:
    folder: str | os.PathLike[str] | None
    given: dict[str, Any]
    """The options that the user set. The framework has its own settings for the others."""

    def __post_init__(self) -> None:
        self.options()  # so that a bad value is refused when the trainer is built

    def root(self, output: str | os.PathLike[str]) -> RunFolder:
        """The folder that the user named, or the default one in the framework's `output`."""
        default = os.path.join(output, DEFAULT_FOLDER)
        return RunFolder(default if self.folder is None else self.folder)

    def options(self, seed: int | None = None, tokenizer: object = None) -> Options:
        return Options.of({**self.given, "progress": False, "seed": seed, "tokenizer": tokenizer})

    def with_options(self, **given: Any) -> "Keywords":
        return replace(self, given=self.given | given)

    @property
    def saves_with_framework(self) -> bool:
        """Whether to save whenever the framework writes a checkpoint, as well as by the clock."""
        return "save_every" not in self.given


class TakesKeywords:
    """Goes before a framework's trainer, which gets all the other arguments."""

    run_folder: str | None = None
    """The folder of the run that this trainer last began. None until it has begun one."""

    def __init__(
        self,
        *args: Any,
        folder: str | os.PathLike[str] | None = None,
        save_every: int | str | None = None,
        keep: int = 3,
        fresh: bool = False,
        strict: bool = True,
        **kwargs: Any,
    ) -> None:
        cadence = {} if save_every is None else {"save_every": save_every}
        self._surefoot = Keywords(
            folder, {"keep": keep, "fresh": fresh, "strict": strict, **cadence}
        )
        super().__init__(*args, **kwargs)

    def _use_keywords(self) -> Keywords:
        """For one training. Only the first starts afresh."""
        keywords = self._surefoot
        self._surefoot = keywords.with_options(fresh=False)
        return keywords
