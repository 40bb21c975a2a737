"""How the supervisors of a job meet, watch each other, and agree on how each start ends."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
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
from surefoot.launch.addresses import Endpoint, interface_towards, listen_if_ours
from surefoot.launch.endings import Ending
from surefoot.launch.gate import (
    OTHER_JOB,
    OTHER_SECRET,
    VARIABLE,
    Gate,
    Pass,
    Stranger,
    knock,
    secret_path,
)
from surefoot.launch.layout import Layout
from surefoot.launch.output import say
from surefoot.network import LOOPBACK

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
        self.status = 1
        """What this supervisor exits with. Set it before `shutdown`."""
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
        self._ranks_store, port = _host_store(_JOIN_SECONDS)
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

    def __init__(self, layout: Layout, program: str) -> None:
        """`program` tells this job from the same user's others."""
        assert layout.endpoint is not None
        endpoint, least, most = layout.endpoint, layout.least_nodes, layout.most_nodes
        # Or it would open a store on every interface, and tell only the first nodes where.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self._least = least
        self._silence = min(_SILENCE_SECONDS, timeout_seconds())
        self._gate: Gate | None = None
        self._ranks_port = 0
        self._passed_over: dict[int, str] = {}
        self._round: Any = None
        self._host_status: int | None = None
        ours = Pass.of(f"{endpoint.owner} {program}")
        address, self._store = self._connect(endpoint, ours, may_host=layout.local_task == 0)
        super().__init__(address)
        self._hosts = self._gate is not None
        self.rank = 0 if self._hosts else -1  # until they have met
        self._leaving = False
        self.job = self._store.compare_set("job", "", self.job).decode()
        wanted = f"{least}:{most}"
        if (theirs := self._store.compare_set("nodes", "", wanted).decode()) != wanted:
            raise SurefootError(
                f"The job at {endpoint} has --nnodes {theirs}, not {wanted}. Give every node the "
                "same, or give another job another port."
            )
        # Nodes are ranked by this name. The host, without which the job ends anyway, comes first
        # and holds the folder. The rest keep a scheduler's order, or else that of their arrival.
        order = (0, 0) if self._hosts else (layout.order, self._store.add("arrivals", 1))
        name = "{:09d}-{:09d}".format(*order)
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

    def _connect(self, endpoint: Endpoint, ours: Pass, *, may_host: bool) -> tuple[str, dist.Store]:
        """Join the job's store, or host it. Also returns the first node's address."""
        deadline, told = time.monotonic() + timeout_seconds(), False
        while True:
            # Asked each time, as a pod's name appears late, and may then move.
            if (address := endpoint.resolve()) is None:
                why = "its name has no IPv4 address"
                if not told:
                    say(f"Waiting for the name {endpoint.host} to get an address.")
                told = True
            else:
                interface_towards(address)  # which refuses a node that has no route
                why = "nothing listens there"
                if store := self._try(endpoint, address, ours, may_host=may_host):
                    return address, store
            if time.monotonic() > deadline:
                for objection in (OTHER_JOB, OTHER_SECRET):
                    if objection in self._passed_over.values():
                        raise _refusal(endpoint, objection)
                raise TrainingError(
                    f"No supervisor answers at {endpoint}: {why}. Start the same command on "
                    "that node, and let this one reach the port."
                )
            time.sleep(0.2)

    def _try(
        self, endpoint: Endpoint, address: str, ours: Pass, *, may_host: bool
    ) -> dist.Store | None:
        for port in endpoint.ports:
            if may_host and (listener := listen_if_ours(address, port)):
                store, store_port = _host_store(2 * self._silence)
                self._gate = Gate(listener, ours, store_port)
                return store
            try:
                line = socket.create_connection((address, port), self._silence)
            except OSError:
                continue
            try:
                store_port = knock(line, ours)
            except Stranger as stranger:
                line.close()
                if endpoint.spare_ports:
                    if port not in self._passed_over:
                        say(f"Port {port} of {endpoint.host} {stranger}. Trying the next.")
                    self._passed_over[port] = str(stranger)
                    continue
                raise _refusal(endpoint, str(stranger)) from None
            _watch_host(line, endpoint, self._silence, self._follow_host)
            if (joined := _join_store(address, store_port, 2 * self._silence)) is None:
                raise TrainingError(
                    f"The supervisor at {endpoint} has admitted this node, which cannot reach its "
                    f"port {store_port}. Let the job's nodes reach all of each other's ports."
                )
            return joined
        return None

    def _follow_host(self, status: int | None) -> None:
        """A node that waits to meet, as a spare does, has no ranks to tell it how the job ends."""
        if status is not None:
            self._host_status = status
            if self._round is None:
                say(f"The job has ended, with status {status}.")
                os._exit(status)  # from any thread, as the main one may be waiting in the store

    def _new_ranks_store(self) -> int:
        assert self._gate is not None
        if self._ranks_port:
            self._gate.close(self._ranks_port)
        self._ranks_port = self._gate.expose(super()._new_ranks_store())
        return self._ranks_port

    def next_rendezvous(self) -> RendezvousInfo:
        self._round = None
        self._follow_host(self._host_status)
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
        if self._gate is not None:
            self._gate.announce_end(self.status)
        with contextlib.suppress(dist.DistError):
            if self._round is not None:
                self._round.add("left", 1)
                deadline = time.monotonic() + self._silence
                while self._hosts and self._round.add("left", 0) < self.size:
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.05)
        time.sleep(0.1 * self._hosts)  # the last answer is still passing the gate
        return self._rendezvous.shutdown() if self._hosts else True


def _refusal(endpoint: Endpoint, objection: str) -> SurefootError:
    if objection == OTHER_SECRET:
        return SurefootError(
            f"The supervisor at {endpoint} {objection}, so this node cannot join it. If they are "
            f"one job, give every node the same {VARIABLE}, or the same file {secret_path()}. "
            "Otherwise give this job another port."
        )
    if objection == OTHER_JOB:
        return SurefootError(
            f"The supervisor at {endpoint} {objection}: its script or its arguments differ. Run "
            "the same command on every node, or give this job another port."
        )
    return TrainingError(
        f"Something listens at {endpoint}, but {objection}. If it is another program, give every "
        "node another port in --rdzv-endpoint."
    )


def unreachable(endpoint: Endpoint | None) -> str:
    return (
        f"The supervisor at {endpoint} has ended, or cannot be reached. If the job is not "
        "finished, run the same command again."
    )


def _watch_host(
    line: socket.socket, endpoint: Endpoint, seconds: float, on_end: Callable[[int], None]
) -> None:
    """Exit if cut off: a call to a store that cannot be reached never returns."""
    line.settimeout(None)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause = max(1, round(seconds / 3))
    for name, value in {"TCP_KEEPIDLE": pause, "TCP_KEEPINTVL": pause, "TCP_KEEPCNT": 4}.items():
        if hasattr(socket, name):
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def listen() -> None:
        try:
            if status := line.recv(1):
                on_end(status[0])
        except ConnectionError:
            pass  # the host has ended, which the next call to its store will find
        except OSError:
            say(unreachable(endpoint))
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


def _host_store(seconds: float) -> tuple[dist.Store, int]:
    """A store and its port. It is on a socket of ours, as torch's would be on every interface."""
    listener = socket.create_server((LOOPBACK, 0), backlog=1024)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port
