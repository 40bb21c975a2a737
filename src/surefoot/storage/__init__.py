"""Where a run folder's bytes live: file systems and object stores, and the lock on them.

Nothing here imports torch or NumPy.
"""

import os
import sys

from surefoot.errors import SurefootError

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise SurefootError(
        "Windows is not supported, as surefoot needs POSIX locks, renames and signals. "
        "Run it under WSL 2, with the run folder on the Linux file system."
    )
