"""Which address of this machine the other nodes can reach."""

import errno
import os
import socket
from dataclasses import dataclass

from surefoot.errors import SurefootError
from surefoot.network import GLOO_INTERFACE, address_towards, interface_of, interfaces, is_loopback


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    spare_ports: int = 0
    """How many of the next ports may serve, if another job has this one."""
    owner: str = ""
    """A scheduler's name for the job that meets here."""

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise SurefootError(
                f"--rdzv-endpoint is the first node's name and a free port, such as node0:29500, "
                f"not {text!r}."
            )
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def ports(self) -> range:
        return range(self.port, self.port + 1 + self.spare_ports)

    def resolve(self) -> str | None:
        """The address at which every node finds the first. None while its name is not known."""
        try:
            address = socket.gethostbyname(self.host)
        except OSError:
            return None
        except UnicodeError as error:
            raise SurefootError(
                f"--rdzv-endpoint {self} does not name a host ({error}). "
                "Give the first node's name or address."
            ) from None
        if self.host in (address, "localhost") or not is_loopback(address):
            return address
        # Debian resolves a machine's own name to 127.0.1.1, where no other machine finds it.
        known = interfaces()
        outer = [name for name, each in known.items() if not is_loopback(each[0])]
        chosen = os.environ.get(GLOO_INTERFACE, "").split(",")[0] or (len(outer) == 1 and outer[0])
        if chosen not in known:
            raise SurefootError(
                f"{self.host} resolves to {address} here, which other nodes cannot reach. Set "
                f"{GLOO_INTERFACE} to the interface that they can "
                f"({', '.join(outer) or 'none is up'}), or give --rdzv-endpoint its address."
            )
        return known[chosen][0]


def listen_if_ours(address: str, port: int) -> socket.socket | None:
    """None if the address is another machine's, or another supervisor here was first."""
    try:
        return socket.create_server((address, port), backlog=1024)
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
            return None
        raise SurefootError(
            f"Cannot listen on {address}:{port}: {error.strerror}. Choose another --rdzv-endpoint."
        ) from None


def interface_towards(address: str) -> dict[str, str]:
    """The variable that keeps gloo on the route to an address, unless the user has set it.

    Left alone, gloo listens wherever the host's name resolves to.
    """
    if GLOO_INTERFACE in os.environ:
        return {}
    if name := interface_of(address_towards(address)):
        return {GLOO_INTERFACE: name}
    raise SurefootError(
        f"No interface of this node leads to {address}. Check --rdzv-endpoint, or set "
        f"{GLOO_INTERFACE} to one of: {', '.join(interfaces())}."
    )
