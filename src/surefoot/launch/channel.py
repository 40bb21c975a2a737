"""JSON messages between two processes, either of which may be killed in the middle of one."""

import contextlib
import json
import os
import socket
import threading
import time
from multiprocessing.connection import wait
from typing import Any

_ANSWER_SECONDS = 30.0


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.open = True
        self._end, self._unread = end, b""
        self._sending, self._asking = threading.Lock(), threading.Lock()
        end.setblocking(True)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, message: dict[str, Any]) -> None:
        with self._sending, contextlib.suppress(OSError):  # `receive` finds that the other is gone
            self._end.sendall(json.dumps(message).encode() + b"\n")

    def ask(self, message: dict[str, Any]) -> None:
        """Send a message, and wait until the other end has acted on it."""
        number, deadline = os.urandom(8).hex(), time.monotonic() + _ANSWER_SECONDS
        with self._asking:  # or one thread would take another's answer
            self.send({**message, "number": number})
            while self.open and wait([self.fileno()], deadline - time.monotonic()):
                if {"number": number} in self.receive():
                    return

    def answer(self, message: dict[str, Any]) -> None:
        self.send({"number": message["number"]})

    def drop_unfinished(self) -> None:
        """Call once the sender has died, if another is to use its end."""
        self._unread = b""

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived whole. It never waits."""
        while self.open:
            try:
                data = self._end.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self._unread, self.open = self._unread + data, bool(data)
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.open = False
        self._end.close()
