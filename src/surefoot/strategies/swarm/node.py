"""This process's node of the DHT, and the records that it keeps up there."""

import contextlib
import logging
import math
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from hivemind import DHT
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.routing import DHTID
from hivemind.utils import MPFuture, get_dht_time

from surefoot.errors import SurefootError
from surefoot.strategies.swarm import helpers, members
from surefoot.strategies.swarm.helpers import HelperLost, Interrupted
from surefoot.strategies.swarm.identity import Identity
from surefoot.strategies.swarm.options import SwarmOptions

log = logging.getLogger("surefoot")

POLL_SECONDS = 0.1


class _DHT(DHT):
    sockets: str

    def run(self) -> None:
        helpers.become_helper(self.sockets)
        super().run()


async def _end_with_daemon(_: Any, node: Any) -> None:
    """Without its daemon a peer would see an empty swarm, and train on alone."""
    status = await node.p2p._child.wait()
    if node.is_alive:
        os._exit(1 if status >= 0 else 128 - status)


class Node:
    """A context manager. Without an identity it only reads."""

    def __init__(
        self,
        options: SwarmOptions,
        identity: Identity | None = None,
        stopping: Callable[[], bool] = bool,
    ) -> None:
        self.options, self.identity, self.stopping = options, identity, stopping
        self.members_key = f"{options.prefix}_members"
        self._secret = options.invitation and members.secret_in(
            options.invitation, founding=not options.peers
        )
        self.dht: Any = None
        self._helpers: list[Any] = []
        self._undo = contextlib.ExitStack()
        self._due: dict[str, tuple[float, Any, float]] = {}  # key: when, value, lifetime
        self._wanted_until: dict[str, float] = {}
        self._lock = threading.Lock()
        self._posted, self._closing = threading.Event(), threading.Event()
        self._failure: HelperLost | None = None

    def __enter__(self) -> "Node":
        # Its locks are shared with any process that this one was forked from, and with earlier
        # helpers. One that was killed while it held them would stop this process for good.
        MPFuture.reset_backend()
        with contextlib.ExitStack() as stack:
            # Not under TMPDIR: the path of a socket has room for about 100 characters.
            self.sockets = tempfile.mkdtemp(prefix="surefoot-swarm-", dir="/tmp")
            stack.callback(shutil.rmtree, self.sockets, ignore_errors=True)
            stack.callback(self._end_helpers)
            self._connect()
            self.dht.run_coroutine(_end_with_daemon, return_future=True)
            herald = threading.Thread(target=self._herald, daemon=True)
            herald.start()
            stack.callback(self._withdraw, herald)
            if self._secret:
                own = self.dht.peer_id.to_bytes()
                self.post(self.members_key, own, self.options.silence, renew_for=math.inf)
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    # Connecting

    def _connect(self) -> None:
        options = self.options
        deadline, told = time.monotonic() + options.timeout, False
        while (problem := self._try_to_connect()) is not None:
            self._end_helpers()
            if not options.peers:
                raise SurefootError(f"The swarm's daemon did not start: {problem}")
            if "already taken" in problem:
                raise SurefootError(
                    f"Another peer of this swarm uses the key {options.identity}. "
                    "Give each peer an identity of its own."
                )
            listed = ", ".join(options.peers)
            # A connection was made, and the ping that follows it was not answered.
            closed = _refused(options) if "responded to a ping" in problem else ""
            if time.monotonic() >= deadline:
                raise SurefootError(
                    f"No peer answered at {listed} in {options.timeout:g} s ({problem}). Check "
                    "that one is running there, with a clock within 3 s of this one, or give the "
                    f"address of another.{closed}"
                )
            if not told:
                log.warning(
                    "No peer answers at %s. Trying for %g s.%s", listed, options.timeout, closed
                )
                told = True
            self.sleep(1)

    def _try_to_connect(self) -> str | None:
        options, identity = self.options, self.identity
        settings: dict[str, Any] = {"host_maddrs": None, "no_listen": True}
        if identity is not None and not options.client_mode:
            port = self._port(identity)
            settings = {"host_maddrs": [_multiaddress(options.host, port)]}
            if options.announce:
                settings["announce_maddrs"] = [_multiaddress(options.announce, port)]
        if identity is not None:
            settings |= {
                "identity_path": str(identity.path),
                "node_id": DHTID.generate(source=identity.owner),
                # A default key belongs to one run folder, which has a lock.
                "check_if_identity_free": options.identity is not None,
            }
        if self._secret:
            settings["authorizer"] = members.Authorizer(self._secret, identity and identity.key)
        self.dht = _DHT(
            list(options.peers),
            start=False,
            client_mode=options.client_mode,
            record_validators=[RSASignatureValidator(identity and identity.key)],
            wait_timeout=max(options.matchmaking, 3),
            bootstrap_timeout=options.silence,
            cache_refresh_before_expiry=0,
            **settings,
        )
        error = self.launch(self.dht)
        return None if error is None else str(error).strip().rstrip(".")

    def _port(self, identity: Identity) -> int:
        host, wanted = self.options.host, self.options.port
        # The daemon shares a port that is in use, and would get half of its connections.
        for port in [wanted] if wanted else [identity.last_port() or 0, 0]:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((host, port))
                except OSError as error:
                    problem = error.strerror
                    continue
                free = probe.getsockname()[1]
            identity.keep_port(free)
            return free
        raise SurefootError(
            f"Cannot listen on {host}, port {port}: {problem}. Give the swarm another host or port."
        )

    def launch(self, helper: Any) -> BaseException | None:
        """Start a helper process, and return the reason if it failed."""
        helper.sockets = self.sockets
        with helpers.tied():
            helper.start()
        self._helpers.append(helper)
        while not self.wait(helper._ready, 1):
            if not (helper.is_alive() or self.wait(helper._ready, 1)):
                return _lost(helper)
        return helper._ready.exception()

    def addresses(self) -> list[str]:
        """Where others reach this peer, with any loopback address last."""
        found = [] if self.options.client_mode else map(str, self.dht.get_visible_maddrs())
        return sorted(found, key=lambda each: each.startswith(("/ip4/127.", "/ip6/::1/")))

    # Waiting

    def check(self) -> None:
        if self.stopping():
            raise Interrupted
        if self._failure is not None:
            raise self._failure

    def sleep(self, seconds: float) -> None:
        self.wait(MPFuture(), seconds)

    def wait(self, future: Any, seconds: float = math.inf) -> bool:
        """Whether the future was done in time. Raises if the run is stopping."""
        deadline = time.monotonic() + seconds
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            self.check()
            with contextlib.suppress(TimeoutError):
                future.exception(min(left, POLL_SECONDS))
        return future.done()

    # Records

    def read(self, key: str) -> dict[Any, Any] | None:
        """The signed, unexpired records under a key, by owner. None if the DHT did not answer."""
        future = self.dht.get(key, latest=True, return_future=True)
        if not self.wait(future, self.options.timeout) or future.exception():
            self.check()
            return None
        found = future.result()
        return signed(found and found.value)

    def post(self, key: str, value: Any, lifetime: float, *, renew_for: float = 0) -> None:
        """Publish a record soon, and keep it up for `renew_for` seconds if the node lives.

        Give a key the same lifetime each time: the DHT keeps whichever record expires last.
        """
        with self._lock:
            self._due[key] = (0.0, value, lifetime)
            self._wanted_until[key] = time.monotonic() + renew_for
        self._posted.set()

    def flush(self) -> None:
        """Publish what is due now, and wait for it."""
        for future in self._store_due():
            self.wait(future, self.options.timeout)

    def _store_due(self) -> list[Any]:
        now, futures = time.monotonic(), []
        with self._lock:
            for key, (when, value, lifetime) in self._due.items():
                if when <= now and self.identity is not None:
                    renew = now + lifetime < self._wanted_until[key]
                    again = now + lifetime / 4 if renew else math.inf
                    self._due[key] = (again, value, lifetime)
                    until, owner = get_dht_time() + lifetime, self.identity.owner
                    futures.append(self.dht.store(key, value, until, owner, return_future=True))
        return futures

    def _herald(self) -> None:
        # Only the newest value of a key is sent, so a fast peer does not flood the DHT.
        while not self._closing.wait(POLL_SECONDS / 2):
            self._posted.wait(POLL_SECONDS * 2)
            self._posted.clear()
            if dead := [helper for helper in self._helpers if not helper.is_alive()]:
                self._fail(_lost(dead[0]))
            else:
                _wait_for_all(self._store_due(), self.options.matchmaking / 4)

    def _fail(self, failure: HelperLost) -> None:
        """hivemind waits for its helpers with no limit. End those waits."""
        self._failure = failure
        for reference in list(MPFuture._active_futures.values()):
            with contextlib.suppress(Exception):
                reference().set_exception(failure)

    def _withdraw(self, herald: threading.Thread) -> None:
        self._closing.set()
        self._posted.set()
        herald.join()
        if self._failure is None:
            # A record is replaced only by one that expires later.
            for key, (_, _, lifetime) in list(self._due.items()):
                self.post(key, None, lifetime)
            _wait_for_all(self._store_due(), self.options.matchmaking)

    def _end_helpers(self) -> None:
        if self.dht in self._helpers and self.dht._ready.done():
            with contextlib.suppress(OSError):
                self.dht.shutdown()  # which ends the daemon
        while self._helpers:
            helpers.end(self._helpers.pop())


def signed(records: Any) -> dict[Any, Any]:
    """The values that their owners have signed. Anyone can write under any other subkey."""
    if not isinstance(records, dict):
        return {}
    return {
        owner: record.value
        for owner, record in records.items()
        if isinstance(owner, bytes)
        and RSASignatureValidator._PUBLIC_KEY_RE.fullmatch(owner)
        and getattr(record, "value", None) is not None
    }


def _wait_for_all(futures: list[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for future in futures:
        with contextlib.suppress(TimeoutError):
            future.exception(max(0, deadline - time.monotonic()))


def _refused(options: SwarmOptions) -> str:
    if options.invitation:
        return (
            f" The swarm may have another invitation than {options.invitation}, or be open: then "
            "give open=true."
        )
    return " The swarm may be members-only: ask a member for its invitation, and give that file."


def _multiaddress(host: str, port: int) -> str:
    return f"/ip{6 if ':' in host else 4}/{host}/tcp/{port}"


def _lost(helper: Any) -> HelperLost:
    return HelperLost(
        f"One of this peer's helper processes ended, with status {helper.exitcode}. Check that "
        "memory and /dev/shm have room, and run again to rejoin."
    )
