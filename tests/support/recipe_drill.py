"""`surefoot drill` on a recipe, with each start a fork instead of a new interpreter."""

import os
import signal
import sys
import types
from unittest import mock

from support.command import surefoot
from support.processes import Child
from surefoot.cli import main
from surefoot.debug import processes


def drill(recipe, *words, kills=2):
    # Strict, so that every resume is checked, and a false alarm fails the drill.
    command = ("surefoot", "train", recipe, "--out", "{}", "strict=true", *words)
    forks = types.SimpleNamespace(Popen=_fork, DEVNULL=None, STDOUT=None)
    with mock.patch.object(processes, "subprocess", forks):
        return surefoot("drill", "--seed", 1, "--kills", kills, "--", *command)


def _fork(command, *, env, stdout, **_):
    def run():
        os.environ.update(env)
        os.dup2(stdout.fileno(), 1)
        os.dup2(stdout.fileno(), 2)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.exit(main(command[1:]))

    return Child(run)
