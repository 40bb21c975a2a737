"""The tokenizer that a run keeps in its folder."""

import tempfile
from pathlib import Path
from typing import Any

from surefoot.convert import tokenizer
from surefoot.folder.folder import RunFolder
from surefoot.recipes.pretrained import Pretrained


def stored_tokenizer(folder: str, *, extra: str) -> Any:
    """None if the run has none. `extra` installs transformers."""
    with tempfile.TemporaryDirectory() as unpacked:
        if not tokenizer.unpack(RunFolder(folder), Path(unpacked)):
            return None
        return Pretrained(unpacked, setting=f"{folder}'s tokenizer", extra=extra).tokenizer()
