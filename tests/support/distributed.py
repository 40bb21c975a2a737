"""Groups of real processes on loopback, forked from the test, with torchrun's environment."""

import atexit
import json
import logging
import os
import socket
import sys
import traceback

from support.processes import Child, wait_until
from surefoot.group import join


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    """`work(rank)` on `size` processes. What each prints is kept."""

    def __init__(self, size, scratch, work, *, env=None):
        name = os.urandom(4).hex()
        scratch.mkdir(parents=True, exist_ok=True)
        self._logs = [scratch / f"{name}-{rank}.log" for rank in range(size)]
        self._results = [scratch / f"{name}-{rank}.json" for rank in range(size)]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **(env or {})}
        shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        self.children = [
            Child(self._member, work, rank, {**shared, "RANK": rank, "LOCAL_RANK": rank})
            for rank in range(size)
        ]

    def _member(self, work, rank, env):
        os.environ.update({key: str(value) for key, value in env.items()})
        log = os.open(self._logs[rank], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        logging.getLogger().handlers.clear()
        atexit._clear()  # the test process's own
        try:
            self._results[rank].write_text(json.dumps(work(rank)))
        finally:
            atexit._run_exitfuncs()

    def wait(self, seconds=240):
        """Every exit status, by rank."""
        try:
            wait_until(lambda: None not in [child.poll() for child in self.children], seconds)
        except TimeoutError:
            raise TimeoutError(self.output()) from None
        finally:
            self.kill()
        return [child.status for child in self.children]

    def kill(self):
        for child in self.children:
            child.kill()

    def output(self, rank=None):
        logs = self._logs if rank is None else [self._logs[rank]]
        return "\n".join(log.read_text() for log in logs if log.exists())

    def results(self):
        statuses = self.wait()
        assert not any(statuses), f"exit statuses {statuses}\n{self.output()}"
        return [json.loads(result.read_text()) for result in self._results]


def on_ranks(size, scratch, work, **options):
    """What `work(rank)` returns, as JSON, on each process."""
    return Job(size, scratch, work, **options).results()


def run_cases(size, scratch, cases):
    """Many functions in one group, which is quicker than a group for each.

    Gives {name: a result for each rank}. One that raised is {"error": its class, "message": ...}.
    """

    def work(rank):
        join()
        return {name: _outcome(case) for name, case in cases.items()}

    ranks = on_ranks(size, scratch, work)
    return {name: [results[name] for results in ranks] for name in cases}


def _outcome(case):
    try:
        return case()
    except Exception as error:
        traceback.print_exc()
        return {"error": type(error).__name__, "message": str(error)}
