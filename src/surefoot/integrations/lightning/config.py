"""LightningCLI's config.yaml, which the same command must be able to find there."""

import os
import tempfile
from pathlib import Path
from typing import Any

import fsspec


def is_config_saver(callback: Any) -> bool:
    """By name, as importing LightningCLI's module takes long."""
    return any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__)


def put_off(trainer: Any) -> list[Any]:
    """The callbacks that would refuse an existing file. They now wait for `save`."""
    savers = filter(is_config_saver, trainer.callbacks)
    waiting = [e for e in savers if e.save_to_log_dir and not (e.overwrite or e.already_saved)]
    for each in waiting:
        each.already_saved = True
    return waiting


def save(trainer: Any, waiting: list[Any], *, resumed: bool) -> None:
    """Another run's config is still not overwritten."""
    for each in waiting:
        path = os.path.join(trainer.log_dir, each.config_filename)
        is_own = resumed or (trainer.is_global_zero and _holds_the_same(path, each))
        each.already_saved, each.overwrite = False, trainer.strategy.broadcast(is_own)
        each.setup(trainer, trainer.lightning_module, "fit")
        each.overwrite = False


def _holds_the_same(path: str, saver: Any) -> bool:
    filesystem, name = fsspec.url_to_fs(path)
    if not filesystem.isfile(name):
        return False
    with tempfile.TemporaryDirectory() as folder:
        new = Path(folder, saver.config_filename)
        saver.parser.save(saver.config, os.fspath(new), skip_none=False, multifile=saver.multifile)
        return new.read_bytes() == filesystem.cat_file(name)
