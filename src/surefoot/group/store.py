"""The key-value store through which torchrun's processes find each other."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from surefoot import _torch
from surefoot.errors import TrainingError
from surefoot.network import GLOO_INTERFACE, LOOPBACK, address_towards, interface_of, is_loopback
from surefoot.supervision import supervisor


def shares_agent_store() -> bool:
    """Whether the store belongs to torchrun, and so outlives a restart. Else it is rank 0's."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A store that holds nothing from before a restart."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts = rank == 0 and not shares_agent_store()
    listener = None
    if host in (LOOPBACK, "localhost") and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        host = host if shares_agent_store() else LOOPBACK
        # Left to themselves, gloo and the store listen on every interface.
        os.environ.setdefault(GLOO_INTERFACE, interface_of(LOOPBACK) or "lo")
        listener = socket.create_server((host, port)).detach() if hosts else None
    store = dist.TCPStore(
        host, port, size, hosts, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    return _of_this_attempt(store, rank, size, timeout)


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Have gloo use the route between the nodes, where its own choice would be loopback.

    It listens where the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1.
    """
    ours = address_towards(os.environ.get("MASTER_ADDR", LOOPBACK)) or LOOPBACK
    store.set(f"surefoot/address/{rank}", ours)
    if GLOO_INTERFACE in os.environ or _name_is_reachable():
        return
    if is_loopback(ours):  # the first node, which finds the way from the others' addresses
        theirs = (store.get(f"surefoot/address/{other}").decode() for other in range(size))
        outer = next((address for address in theirs if not is_loopback(address)), None)
        ours = (outer and address_towards(outer)) or LOOPBACK
    if not is_loopback(ours) and (name := interface_of(ours)):
        os.environ[GLOO_INTERFACE] = name


def _name_is_reachable() -> bool:
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        return False
    return not is_loopback(address) and interface_of(address) is not None


def guard_init_process_group() -> None:
    """Keep a framework's own call from reading the addresses of torchrun's dead processes."""
    if dist.is_available():
        handlers = _torch.rendezvous_handlers()
        for scheme in ("env", "tcp"):
            handlers[scheme] = partial(_meet_anew, handlers[scheme])


def _meet_anew(handler: Callable[..., Any], url: str, **options: Any) -> Iterator[Any]:
    for store, rank, size in handler(url, **options):
        if shares_agent_store() and supervisor() is None:  # which has a new store at each start
            store = _of_this_attempt(store, rank, size, store.timeout)
        yield store, rank, size


def _of_this_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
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
