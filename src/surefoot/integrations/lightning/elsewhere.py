"""Keeping a `replay` or a `drill` from writing over Lightning's files of the real run."""

import os
from typing import Any

from surefoot.debug.questions import Question


def redirect(trainer: Any, package: Any, question: Question) -> None:
    """For the rest of the script, which may go on to test the model and log that."""
    if root := question.elsewhere(trainer.default_root_dir):
        trainer._default_root_dir = root
    for index, callback in enumerate(trainer.checkpoint_callbacks):
        folder = getattr(callback, "dirpath", None)
        if folder and (other := question.elsewhere(os.fspath(folder))):
            callback.dirpath = os.path.join(other, f"checkpoints-{index}")
    trainer.loggers = [_stand_in(each, package, question) or each for each in trainer.loggers]


def _stand_in(logger: Any, package: Any, question: Question) -> Any:
    """A logger that takes any call and keeps nothing."""
    folder = question.elsewhere(os.fspath(logger.save_dir or os.curdir))
    if folder is None:
        return None
    places = {"save_dir": folder, "log_dir": folder, "root_dir": folder}
    return type(type(logger).__name__, (package.loggers.logger.DummyLogger,), places)()
