"""A swarm's options, checked."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.arguments import choice, required, seconds
from surefoot.errors import SurefootError

LOOPBACK = "127.0.0.1"
DEFAULT_PREFIX = "surefoot"
DEFAULT_MATCHMAKING_SECONDS = 5.0
DEFAULT_TIMEOUT_SECONDS = 60.0

_ADDRESS = re.compile(r"/(ip4|ip6|dns4|dns6|dns)/[^/\s,]+/tcp/\d{1,5}/p2p/[1-9A-HJ-NP-Za-km-z]+")


@dataclass(frozen=True)
class SwarmOptions:
    peers: tuple[str, ...] = ()
    prefix: str = DEFAULT_PREFIX
    host: str = LOOPBACK
    port: int | None = None
    announce: str | None = None
    identity: Path | None = None
    client_mode: bool = False
    compression: str | None = None
    min_peers: int = 1
    matchmaking: float = DEFAULT_MATCHMAKING_SECONDS
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    invitation: Path | None = None
    open: bool = False

    @property
    def silence(self) -> float:
        """The seconds after which a peer that has sent nothing counts as gone."""
        return 3 * self.matchmaking

    @classmethod
    def of(cls, **given: Any) -> "SwarmOptions":
        port, announce, identity = given["port"], given["announce"], given["identity"]
        compression = given["compression"] or "none"
        given.update(
            peers=addresses(given["peers"]),
            prefix=checked_prefix(given["prefix"]),
            host=_ip("host", given["host"]),
            port=None if port is None else required("The swarm's port", port),
            announce=None if announce is None else _ip("announce", announce),
            identity=_path(identity),
            invitation=_path(given["invitation"]),
            compression=choice("The swarm's compression", compression, ("none", "fp16", "8bit")),
            min_peers=required("The swarm's min_peers", given["min_peers"]),
            matchmaking=seconds("The swarm's matchmaking", given["matchmaking"]),
            timeout=seconds("The swarm's timeout", given["timeout"]),
        )
        if given["compression"] == "none":
            given["compression"] = None
        options = cls(**given)
        options._check()
        return options

    def _check(self) -> None:
        for name in ("client_mode", "open"):
            if not isinstance(value := getattr(self, name), bool):
                raise SurefootError(f"{name} is true or false, not {value!r}.")
        if self.open and self.invitation:
            raise SurefootError("An open swarm has no invitation. Leave out one of the two.")
        if self.client_mode and not self.peers:
            raise SurefootError(
                "Nobody can connect to a peer in client mode, so it cannot start a swarm. "
                "Give it the address of another peer, as the strategy's option peers."
            )
        if self.port is not None and self.port > 65535:
            raise SurefootError(f"The swarm's port is at most 65535, not {self.port}.")
        if self.announce and self.port is None:
            raise SurefootError(f"announce={self.announce} needs a port: the one that is open.")
        if self.timeout < 2 * self.matchmaking:
            raise SurefootError(
                f"The swarm's timeout, {self.timeout:g} s, must be at least twice its "
                f"matchmaking, {self.matchmaking:g} s."
            )


def addresses(given: Any) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) else [given] if given else []
    for address in listed:
        if not (isinstance(address, str) and _ADDRESS.fullmatch(address)):
            raise SurefootError(
                f"{address!r} is not a peer's address. Each peer prints its own when it starts, "
                "such as /ip4/127.0.0.1/tcp/31337/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7D."
            )
    return tuple(listed)


def checked_prefix(given: Any) -> str:
    if not re.fullmatch(r"[\w-]+", str(given)):
        raise SurefootError(f"A swarm's prefix has letters, digits, - and _ only, not {given!r}.")
    return str(given)


def _path(given: Any) -> Path | None:
    return None if given is None else Path(str(given)).expanduser()


def _ip(name: str, given: Any) -> str:
    try:
        return str(ipaddress.ip_address(str(given)))
    except ValueError:
        raise SurefootError(
            f"The swarm's {name} is an IP address, such as 192.168.1.20, not {given!r}."
        ) from None
