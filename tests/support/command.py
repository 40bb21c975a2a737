"""The `surefoot` command, run in a fork (quick) or as a new process (with its own imports)."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from support.processes import Child
from surefoot.cli import main


@dataclass(frozen=True)
class Ended:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, f"exit status {self.status}\n{self.out}\n{self.err}"
        return self

    def refused(self):
        """The message of an error in the user's input."""
        assert self.status == 2, f"exit status {self.status}\n{self.out}\n{self.err}"
        assert "Traceback" not in self.err, self.err
        return self.err

    def json(self):
        return json.loads(self.ok().out)

    def rows(self):
        return [json.loads(line) for line in self.ok().out.split("\n") if line]


class Command(Child):
    """A running command. It has the test's environment, monkeypatches and imported modules."""

    def __init__(self, *words, env=None):
        self._outputs = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        super().__init__(self._main, [str(word) for word in words], env or {})

    def _main(self, argv, env):
        os.environ.update(env)
        os.dup2(self._outputs[0].fileno(), 1)
        os.dup2(self._outputs[1].fileno(), 2)
        # pytest has put its own objects in these places.
        sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", encoding="utf-8", closefd=False, buffering=1)  # noqa: SIM115
        logging.getLogger().handlers.clear()
        sys.exit(main(argv))

    def end(self):
        """Wait for the command, and collect what it printed."""
        status, texts = self.wait(), []
        for file in self._outputs:
            with file:
                file.seek(0)
                texts.append(file.read().decode())
        return Ended(status, *texts)


start = Command


def surefoot(*words, env=None):
    return Command(*words, env=env).end()


def spawn(*words, env=None):
    """Run it as a user does. It takes seconds if it imports torch."""
    done = subprocess.run(
        [sys.executable, "-m", "surefoot", *map(str, words)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )
    return Ended(done.returncode, done.stdout, done.stderr)
