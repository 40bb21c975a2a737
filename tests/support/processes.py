"""Real child processes that start at once, because they are forks of the test process."""

import contextlib
import os
import signal
import sys
import time
import traceback

# The first optimizer imports this, which takes seconds. Pay once here, not in every child.
import torch._dynamo  # noqa: F401


class Child:
    """Runs `target(*args, **kwargs)` in a fork that leads its own process group."""

    def __init__(self, target, *args, **kwargs):
        self.status = None
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(_run(target, args, kwargs))

    def poll(self):
        """The exit status, negative for a signal, or None while the child runs."""
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
        return self.status

    def wait(self, seconds=240):
        try:
            wait_until(lambda: self.poll() is not None, seconds)
        except TimeoutError:
            self.kill()
            raise
        return self.status

    def send(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        return self.wait()


def _run(target, args, kwargs):
    os.setpgid(0, 0)
    try:
        target(*args, **kwargs)
        return 0
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()


def die():
    """End this process as a power cut or the kernel would."""
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} seconds")
        time.sleep(0.003)
