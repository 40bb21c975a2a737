"""The key-value store through which torchrun's processes find each other."""

import os
import socket
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from surefoot.errors import TrainingError

_LOOPBACK = "127.0.0.1"


def shares_agent_store() -> bool:
    """Whether the store belongs to torchrun, and so outlives a restart. Else it is rank 0's."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A store that holds nothing from before a restart."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts = rank == 0 and not shares_agent_store()
    listener = None
    if host in (_LOOPBACK, "localhost") and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        host = host if shares_agent_store() else _LOOPBACK
        # Left to themselves, gloo and the store listen on every interface.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        listener = socket.create_server((host, port)).detach() if hosts else None
    store = dist.TCPStore(
        host, port, size, hosts, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    meeting = dist.PrefixStore("surefoot/meeting", store)
    token = _welcome(meeting, size, timeout) if rank == 0 else _arrive(meeting, rank)
    return dist.PrefixStore(token, store)


# torchrun's store still holds the addresses of dead processes, and gloo would connect to those.
# The restart count cannot tell attempts apart, as it differs between nodes. So each process
# announces itself under a random name, and rank 0 answers that name with this attempt's prefix.


def _arrive(store: dist.Store, rank: int) -> str:
    name = os.urandom(8).hex()
    store.set(f"name/{rank}", name)
    token = store.get(f"answer/{name}").decode()
    store.set(f"{token}/{rank}", "here")
    return token


def _welcome(store: dist.Store, size: int, timeout: timedelta) -> str:
    token, deadline = os.urandom(8).hex(), time.monotonic() + timeout.total_seconds()
    awaited, pause = list(range(1, size)), 0.005
    while awaited := [rank for rank in awaited if not store.check([f"{token}/{rank}"])]:
        for rank in awaited:
            if store.check([f"name/{rank}"]):
                store.set(f"answer/{store.get(f'name/{rank}').decode()}", token)
        if time.monotonic() > deadline:
            raise TrainingError(
                f"Rank {', '.join(map(str, awaited))} of {size} did not join within "
                f"{timeout.total_seconds():.0f} seconds. Check that every node runs the script."
            )
        time.sleep(pause)
        pause = min(1.2 * pause, 0.1)
    return token
