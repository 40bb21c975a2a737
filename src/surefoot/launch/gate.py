"""The door of a job of several nodes. Only a machine that proves the secret reaches its stores.

Nodes unpickle what they find in those stores, and torch's have no password. So they listen on
loopback, and the gate passes on the connections of the machines that it has admitted.

    gate: greeting, nonce      node: nonce, proof, job      gate: proof, job, the store's port

The connection then stays open, and the gate's last word on it is the job's exit status.
"""

import asyncio
import contextlib
import hashlib
import hmac
import os
import socket
import struct
import tempfile
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.launch.output import say
from surefoot.network import LOOPBACK

VARIABLE = "SUREFOOT_JOB_SECRET"
OTHER_SECRET, OTHER_JOB = "has another secret", "runs another job"
_GREETING = b"surefoot gate 1\n"
_SIZE = hashlib.sha256().digest_size
_PORT = struct.Struct("!H")
_ANSWER_SECONDS = 30.0

_Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Stranger(Exception):
    """What listens at a port is not this job's gate. The message completes "HOST:PORT ..."."""


@dataclass(frozen=True, repr=False)
class Pass:
    secret: bytes
    job: bytes
    """What tells this job from another of the same user."""

    @classmethod
    def of(cls, job: str) -> "Pass":
        return cls(os.fsencode(os.environ.get(VARIABLE, "")) or _stored_secret(), job.encode())

    def show(self, role: bytes, nonces: bytes) -> tuple[bytes, bytes]:
        """Proofs of the secret and of the job, which serve for this one conversation."""
        proof = hmac.digest(self.secret, role + nonces, "sha256")
        return proof, hmac.digest(self.secret, proof + self.job, "sha256")

    def objection(self, role: bytes, nonces: bytes, shown: bytes) -> str | None:
        proof, job = self.show(role, nonces)
        if not hmac.compare_digest(proof, shown[:_SIZE]):
            return OTHER_SECRET
        return None if hmac.compare_digest(job, shown[_SIZE:]) else OTHER_JOB


def secret_path() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "surefoot" / "job-secret"


def _stored_secret() -> bytes:
    path = secret_path()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Of the nodes that start together, one makes it, and none sees it half written.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
                print(os.urandom(_SIZE).hex(), file=file, flush=True)
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, path)
        if secret := path.read_bytes().strip():
            return secret
        why = "it is empty"
    except OSError as error:
        why = str(error.strerror)
    raise SurefootError(
        f"The secret that nodes prove to each other cannot be kept in {path}: {why}. Set "
        f"{VARIABLE} to the same long random text on every node."
    )


def knock(line: socket.socket, ours: Pass) -> int:
    """Prove the secret to a gate, and have it prove the same. Returns its store's port."""
    with contextlib.suppress(OSError), line.makefile("rb") as answers:
        if answers.read(len(_GREETING)) == _GREETING:
            nonces = answers.read(_SIZE) + os.urandom(_SIZE)
            line.sendall(nonces[_SIZE:] + b"".join(ours.show(b"node", nonces)))
            shown = answers.read(2 * _SIZE)
            if objection := ours.objection(b"gate", nonces, shown):
                raise Stranger(objection)
            with contextlib.suppress(struct.error):
                return _PORT.unpack(answers.read(_PORT.size))[0]
    raise Stranger("does not answer as a supervisor")


class Gate:
    def __init__(self, listener: socket.socket, ours: Pass, store_port: int) -> None:
        self._address, self._pass = listener.getsockname()[0], ours
        self._admitted = {self._address, LOOPBACK}
        self._refused: set[str] = set()
        self._servers: dict[int, asyncio.Server] = {}
        self._lines: set[asyncio.StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="surefoot-gate", daemon=True).start()
        self._store_port = self.expose(store_port)
        self._door = self._serve(listener, self._admit)

    def expose(self, port: int) -> int:
        """Open a way to a port on loopback. Returns the port at which the nodes find it."""
        return self._serve(socket.create_server((self._address, 0)), partial(self._pass_on, port))

    def close(self, port: int) -> None:
        self._loop.call_soon_threadsafe(self._servers.pop(port).close)

    def announce_end(self, status: int) -> None:
        """Tell every node, and admit no more: one that comes now belongs to the next job."""

        def tell() -> None:
            for line in self._lines:
                line.write(bytes([status % 256]))

        self.close(self._door)
        self._loop.call_soon_threadsafe(tell)

    def _serve(self, listener: socket.socket, handle: _Handler) -> int:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
                await handle(reader, writer)

        port = listener.getsockname()[1]
        starting = asyncio.start_server(serve, sock=listener, backlog=1024)
        self._servers[port] = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        return port

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonce, peer = os.urandom(_SIZE), _peer(writer)
        writer.write(_GREETING + nonce)
        shown = await asyncio.wait_for(reader.readexactly(3 * _SIZE), _ANSWER_SECONDS)
        nonces = nonce + shown[:_SIZE]
        objection = self._pass.objection(b"node", nonces, shown[_SIZE:])
        if objection and peer not in self._refused:
            self._refused.add(peer)
            say(f"Refused a node at {peer}, which {objection}.")
        # A stranger gets no proof, against which it could try guesses.
        if objection != OTHER_SECRET:
            writer.write(b"".join(self._pass.show(b"gate", nonces)))
        if not objection:
            self._admitted.add(peer)
            writer.write(_PORT.pack(self._store_port))
            self._lines.add(writer)
            try:
                await reader.read(1)  # the node watches this connection, to learn if it is cut off
            finally:
                self._lines.discard(writer)

    async def _pass_on(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if _peer(writer) in self._admitted:
            answers, requests = await asyncio.open_connection(LOOPBACK, port)
            await asyncio.gather(_pump(reader, requests), _pump(answers, writer))


def _peer(writer: asyncio.StreamWriter) -> str:
    return (writer.get_extra_info("peername") or [""])[0]


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
