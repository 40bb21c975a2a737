"""The store that a path or a URL names."""

import os
import re

from surefoot.errors import SurefootError
from surefoot.storage.local import LocalStore
from surefoot.storage.remote import RemoteStore
from surefoot.storage.s3 import S3Store
from surefoot.storage.store import Store


def open_store(location: str) -> Store:
    if location.startswith(("s3://", "s3a://")):
        if not location.partition("://")[2].partition("/")[0]:
            raise SurefootError(f"{location} names no bucket. Give s3://BUCKET/FOLDER.")
        return S3Store(location)
    if "://" in location and not location.startswith("file://"):
        return RemoteStore(location)
    # Taken for a path, it would keep the checkpoints on a disk that may go with the machine.
    if re.match(r"[a-z][a-z0-9]+:/[^/]", location) and not os.path.exists(location):
        raise SurefootError(
            f"{location} looks like a URL that has lost a slash, as one does in a pathlib.Path. "
            f'Give the string "{location.replace(":/", "://", 1)}", or an absolute path.'
        )
    # Absolute, because the program may change its working directory while it trains.
    return LocalStore(os.path.abspath(os.path.expanduser(location.removeprefix("file://"))))
