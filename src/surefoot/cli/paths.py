"""Checking the paths that a user names, before anything slow begins."""

import os
from difflib import get_close_matches
from pathlib import Path

from surefoot.errors import SurefootError


def existing(name: str, role: str) -> Path:
    """The readable file or folder `name`. `role` says where it was given, such as "--data"."""
    if not name:
        raise SurefootError(f"{role} is empty. Give it a path.")
    if "://" in name:
        raise SurefootError(f"{role} {name} is a URL. Download it, and give its path.")
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        raise SurefootError(f"{role} {name} does not exist.{_suggestion(path)}")
    if not os.access(path, os.R_OK):
        raise SurefootError(f"{role} {name} cannot be read: permission is denied.")
    return path


def _suggestion(path: Path) -> str:
    try:
        close = get_close_matches(path.name, os.listdir(path.parent), n=1)
    except OSError:
        return ""
    return f" Did you mean {path.parent / close[0]}?" if close else ""
