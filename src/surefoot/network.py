"""Which of this machine's interfaces leads to another machine."""

import socket

import psutil

LOOPBACK = "127.0.0.1"
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def interfaces() -> dict[str, list[str]]:
    """The IPv4 addresses of each."""
    found = {
        name: [each.address for each in addresses if each.family == socket.AF_INET]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def address_towards(host: str) -> str | None:
    """The address from which this machine would connect to a host."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # which sends nothing
            return probe.getsockname()[0]
    except (OSError, UnicodeError):
        return None


def interface_of(address: str | None) -> str | None:
    return next((name for name, own in interfaces().items() if address in own), None)
