"""hivemind in this process, and the helper processes that it forks."""

import contextlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch.multiprocessing

from surefoot import lifetime
from surefoot.errors import TrainingError, need

_tied = False


class Interrupted(Exception):
    """A signal or the time limit came during a wait."""


class HelperLost(TrainingError):
    """A helper process ended while it was needed."""


@cache
def load_hivemind() -> Any:
    """Import hivemind, and undo what that does to the rest of the program."""
    sharing = torch.multiprocessing.get_sharing_strategy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        hivemind = need("hivemind", "swarm")
    # Its choice needs one more process, and a SIGTERM to that one aborts this one.
    torch.multiprocessing.set_sharing_strategy(sharing)
    logging.addLevelName(logging.WARNING, "WARNING")
    if "HIVEMIND_LOGLEVEL" not in os.environ:
        # It prints a traceback for each peer that leaves, which in a swarm is no error.
        logging.getLogger("hivemind").setLevel(logging.CRITICAL)
    # A hook, because the libp2p daemon is started by code that takes none.
    os.register_at_fork(after_in_child=lambda: lifetime.ask_kernel() if _tied else None)
    return hivemind


@contextlib.contextmanager
def tied() -> Iterator[None]:
    """What is forked inside, and what that forks in turn, dies with its parent."""
    global _tied
    _tied = True
    try:
        yield
    finally:
        _tied = False


def become_helper(sockets: str) -> None:
    """The first thing that a helper does. `sockets` is a private folder."""
    # Ctrl-C and a scheduler's signals are for the peer, which needs its helpers to say goodbye.
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if "HIVEMIND_LOGLEVEL" not in os.environ:
        logging.disable()
        warnings.simplefilter("ignore")
        sys.unraisablehook = lambda _: None
    p2p = load_hivemind().p2p.P2P
    p2p._UNIX_SOCKET_PREFIX = f"/unix{sockets}/"
    # As defaults, since the identity check starts a second daemon without passing these on.
    p2p.create.__func__.__kwdefaults__.update(
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
        use_auto_relay=False,
        use_ipfs=False,
        startup_timeout=120,
    )


def end(helper: Any) -> None:
    if helper.pid is not None:
        helper.kill()
        helper.join()
