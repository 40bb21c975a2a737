"""Which address of this machine the other nodes can reach."""

import errno
import ipaddress
import os
import socket
from dataclasses import dataclass

import psutil

from surefoot.errors import SurefootError

LOOPBACK = "127.0.0.1"
_VARIABLE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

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

    def resolve(self) -> str:
        """The address at which every node finds the first."""
        try:
            address = socket.gethostbyname(self.host)
        except (OSError, UnicodeError) as error:
            raise SurefootError(
                f"The host of --rdzv-endpoint {self} has no IPv4 address ({error}). "
                "Give the first node's name or address."
            ) from None
        if self.host in (address, "localhost") or not ipaddress.ip_address(address).is_loopback:
            return address
        # Debian resolves a machine's own name to 127.0.1.1, where no other machine finds it.
        interfaces = _interfaces()
        outer = [name for name, each in interfaces.items() if not each[0].startswith("127.")]
        chosen = os.environ.get(_VARIABLE, "").split(",")[0] or (len(outer) == 1 and outer[0])
        if chosen not in interfaces:
            raise SurefootError(
                f"{self.host} resolves to {address} here, which other nodes cannot reach. Set "
                f"{_VARIABLE} to the interface that they can ({', '.join(outer) or 'none is up'}), "
                "or give --rdzv-endpoint its address."
            )
        return interfaces[chosen][0]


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
    if _VARIABLE in os.environ:
        return {}
    ours = None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        if probe.connect_ex((address, 1)) == 0:  # which sends nothing
            ours = probe.getsockname()[0]
    for name, addresses in _interfaces().items():
        if ours in addresses:
            return {_VARIABLE: name}
    raise SurefootError(
        f"No interface of this node leads to {address}. Check --rdzv-endpoint, or set {_VARIABLE} "
        f"to one of: {', '.join(_interfaces())}."
    )


def _interfaces() -> dict[str, list[str]]:
    found = {
        name: [each.address for each in addresses if each.family == socket.AF_INET]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}
