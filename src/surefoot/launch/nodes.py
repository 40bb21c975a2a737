"""How the supervisors of a job meet, watch each other, and agree on how each start ends."""

import contextlib
import json
import os
import socket
import threading
import time
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from surefoot.errors import SurefootError, TrainingError
from surefoot.group.watch import timeout_seconds
from surefoot.launch.addresses import LOOPBACK, Endpoint, interface_towards, listen_if_ours
from surefoot.launch.endings import Ending

_SILENCE_SECONDS = 15.0
"""A node that is silent for this long is lost."""
_JOIN_SECONDS = 600.0
_LAST_CALL_SECONDS = 3.0
_BEAT_SECONDS = 0.5


class OneNode(RendezvousHandler):
    """A job on one machine. Its supervisor meets nobody, and listens on loopback alone."""

    def __init__(self, address: str = LOOPBACK) -> None:
        self.job = os.urandom(8).hex()
        self.starts = self.rank = 0
        self.size = 1
        self.environment = interface_towards(address)
        self._address = address
        self._ending: Ending | None = None
        self._ranks_store: dist.Store | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        self.starts, self._ending = self.starts + 1, None
        where = RendezvousStoreInfo(self._address, self._new_ranks_store())
        return RendezvousInfo(dist.HashStore(), 0, 1, where)

    def _new_ranks_store(self) -> int:
        """Returns its port. The old one holds the addresses of dead processes."""
        listener = socket.create_server((self._address, 0), backlog=1024)
        port = listener.getsockname()[1]
        self._ranks_store = _host_store(listener, _JOIN_SECONDS)
        return port

    def propose(self, ending: Ending) -> None:
        """Say how this node's ranks have ended."""
        self._ending = ending

    def decided(self) -> Ending | None:
        """How this start ends for all nodes, once that is known."""
        return self._ending

    def announce_leaving(self) -> None:
        """Say that this node has been told to stop."""

    def goes_on_without_leavers(self) -> bool:
        return False

    def get_run_id(self) -> str:
        return self.job

    def get_backend(self) -> str:
        return "c10d"

    def num_nodes_waiting(self) -> int:
        return 0  # a newcomer is one of the things that `decided` reports

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class SeveralNodes(OneNode):
    """torchelastic's rendezvous, in a store that the endpoint's supervisor hosts."""

    def __init__(self, endpoint: Endpoint, least: int, most: int) -> None:
        super().__init__(endpoint.resolve())
        # Or it would open a store on every interface, and tell only the first nodes where.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self._least = least
        self._silence = min(_SILENCE_SECONDS, timeout_seconds())
        self._store, self._hosts = self._connect(endpoint)
        self._round: Any = None
        self._leaving = False
        self.job = self._store.compare_set("job", "", self.job).decode()
        wanted = f"{least}:{most}"
        if (theirs := self._store.compare_set("nodes", "", wanted).decode()) != wanted:
            raise SurefootError(
                f"The job at {endpoint} has --nnodes {theirs}, not {wanted}. Give every node the "
                "same, or give another job another port."
            )
        # Nodes are ranked by this name. The host, without which the job ends anyway, comes first
        # and holds the folder. The rest keep their order, and newcomers go last.
        name = f"{0 if self._hosts else self._store.add('arrivals', 1):09d}"
        self._rendezvous = DynamicRendezvousHandler.from_backend(
            self.job,
            self._store,
            C10dRendezvousBackend(self._store, self.job),
            least,
            most,
            name,
            RendezvousTimeout(
                join=timedelta(seconds=max(_JOIN_SECONDS, timeout_seconds())),
                last_call=timedelta(seconds=_LAST_CALL_SECONDS),
            ),
            keep_alive_interval=max(1, round(self._silence / 3)),
        )

    def _connect(self, endpoint: Endpoint) -> tuple[dist.Store, bool]:
        if listener := listen_if_ours(self._address, endpoint.port):
            return _host_store(listener, 2 * self._silence), True
        deadline = time.monotonic() + timeout_seconds()
        while True:  # torch's own retries print a stack each
            try:
                line = socket.create_connection((self._address, endpoint.port), self._silence)
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise TrainingError(
                        f"No supervisor answers at {endpoint}: {error}. Start the same command on "
                        "that node, and let this one reach the port."
                    ) from None
                time.sleep(0.2)
        _exit_when_cut_off(line, endpoint, self._silence)
        if (store := _join_store(self._address, endpoint.port, 2 * self._silence)) is None:
            raise TrainingError(
                f"Something listens at {endpoint}, but does not answer as a supervisor. If it is "
                "another program, give every node another port in --rdzv-endpoint."
            )
        return store, False

    def next_rendezvous(self) -> RendezvousInfo:
        self._round = None
        met = self._rendezvous.next_rendezvous()
        self._round, self.rank, self.size = met.store, met.rank, met.world_size
        if self._hosts:
            self._round.set("start", json.dumps([self.starts + 1, self._new_ranks_store()]))
        self.starts, port = json.loads(self._round.get("start"))
        self._looked, self._heard, self._beats = 0.0, time.monotonic(), 0
        where = RendezvousStoreInfo(self._address, port)
        return RendezvousInfo(met.store, met.rank, met.world_size, where)

    def propose(self, ending: Ending) -> None:
        """The first proposal holds, but success needs every node."""
        if ending.status != 0 or self._round.add("succeeded", 1) == self.size:
            self._round.compare_set(
                "ending", "", json.dumps(asdict(replace(ending, node=self.rank)))
            )

    def decided(self) -> Ending | None:
        if (now := time.monotonic()) >= self._looked + _BEAT_SECONDS:
            self._looked = now
            self._look_around(now)
        if not self._round.check(["ending"]):
            return None
        return Ending(**json.loads(self._round.get("ending")))

    def _look_around(self, now: float) -> None:
        """Each node listens for the next, so the store's load grows only with their number."""
        self._round.add(f"beats/{self.rank}", 1)
        neighbour = (self.rank + 1) % self.size
        if (beats := self._round.add(f"beats/{neighbour}", 0)) != self._beats:
            self._beats, self._heard = beats, now
        if now > self._heard + self._silence:
            self.propose(Ending(None, f"node {neighbour} is silent for {self._silence:g} seconds"))
        elif self._hosts and self._rendezvous.num_nodes_waiting():
            self.propose(Ending(None, "a node joins"))

    def announce_leaving(self) -> None:
        if not self._leaving:  # a second signal is not a second node
            self._round.add("leaving", self.size if self._hosts else 1)
        self._leaving = True

    def goes_on_without_leavers(self) -> bool:
        leaving = self._round.add("leaving", 0)
        return leaving > 0 and self.size - leaving >= self._least

    def shutdown(self) -> bool:
        """The host stays until the others have learnt how the job ended."""
        with contextlib.suppress(dist.DistError):
            if self._round is not None:
                self._round.add("left", 1)
                deadline = time.monotonic() + self._silence
                while self._hosts and self._round.add("left", 0) < self.size:
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.05)
        return self._rendezvous.shutdown() if self._hosts else True


def unreachable(endpoint: Endpoint | None) -> str:
    return (
        f"The supervisor at {endpoint} has ended, or cannot be reached. If the job is not "
        "finished, run the same command again."
    )


def _exit_when_cut_off(line: socket.socket, endpoint: Endpoint, seconds: float) -> None:
    """A call to a store that cannot be reached never returns, whatever its timeout."""
    line.settimeout(None)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause = max(1, round(seconds / 3))
    for name, value in {"TCP_KEEPIDLE": pause, "TCP_KEEPINTVL": pause, "TCP_KEEPCNT": 4}.items():
        if hasattr(socket, name):
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def listen() -> None:
        try:
            line.recv(1)
        except ConnectionError:
            pass  # the host has ended, which the next call to its store will find
        except OSError:
            os.write(2, f"surefoot: {unreachable(endpoint)}\n".encode())
            os._exit(1)  # and the ranks die with their supervisor

    threading.Thread(target=listen, name="surefoot-endpoint", daemon=True).start()


def _join_store(address: str, port: int, seconds: float) -> dist.Store | None:
    """In a thread, as torch waits for ever for a listener that says nothing."""
    joined: list[dist.Store] = []

    def join() -> None:
        with contextlib.suppress(RuntimeError):
            joined.append(dist.TCPStore(address, port, timeout=timedelta(seconds=seconds)))

    thread = threading.Thread(target=join, name="surefoot-join", daemon=True)
    thread.start()
    thread.join(seconds)
    return joined[0] if joined else None


def _host_store(listener: socket.socket, seconds: float) -> dist.Store:
    """On a socket of ours, as torch's own would listen on every interface."""
    address, port = listener.getsockname()
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
