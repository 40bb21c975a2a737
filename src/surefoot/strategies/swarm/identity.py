"""A peer's private key and its port. They outlive a restart, and stay out of the run folder."""

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder


@dataclass(frozen=True)
class Identity:
    path: Path
    key: Any
    """It gives the peer its address, and signs its records."""
    owner: bytes
    """The public key, as the subkey under which only this peer can write."""

    @classmethod
    def of(cls, folder: RunFolder, path: Path | None) -> "Identity":
        """The key at `path`, or else that of this run folder. A missing one is made."""
        local = folder.local_path and folder.local_path.resolve()
        path = (path or _default_path(str(local or folder.location))).resolve()
        if local and path.is_relative_to(local):
            raise SurefootError(
                f"The private key {path} would be inside the run folder, which gets copied and "
                "shared. Give the strategy's option identity a path outside it."
            )
        return cls.at(path)

    @classmethod
    def at(cls, path: Path) -> "Identity":
        from hivemind.dht.crypto import RSASignatureValidator

        try:
            if not path.exists():
                _generate(path)
            key = _parsed(path)
        except OSError as error:
            raise SurefootError(
                f"Cannot keep this peer's private key at {path}: {error}. "
                "Give the strategy's option identity another path."
            ) from error
        return cls(path, key, RSASignatureValidator(key).local_public_key)

    @property
    def peer_id(self) -> str:
        """The last part of the peer's addresses."""
        from hivemind.p2p import PeerID

        return PeerID.from_identity(self.path.read_bytes()).to_base58()

    def seed(self, run_seed: int) -> int:
        """A seed that no other peer has, though all were started with one command."""
        digest = hashlib.sha256(self.owner + str(run_seed).encode()).digest()
        return int.from_bytes(digest[:7], "little")

    def last_port(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            port = int(self._port_file.read_text())
            return port if 0 < port < 65536 else None
        return None

    def keep_port(self, port: int) -> None:
        """With the same port as well, the address that others were given still works."""
        with contextlib.suppress(OSError):
            self._port_file.write_text(str(port))

    @property
    def _port_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.port")


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "surefoot"


def _default_path(location: str) -> Path:
    # By place and not by the run's id, so that a copy of a folder is another peer.
    return state_folder() / "peers" / f"{hashlib.sha256(location.encode()).hexdigest()[:16]}.key"


def _generate(path: Path) -> None:
    from hivemind.p2p import P2P

    path.parent.mkdir(parents=True, exist_ok=True)
    # The folder is private, which the file is not until it has been written.
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        partial = Path(private) / "key"
        P2P.generate_identity(str(partial))
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def _parsed(path: Path) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from hivemind.proto.crypto_pb2 import PrivateKey
    from hivemind.utils.crypto import RSAPrivateKey

    key = RSAPrivateKey.__new__(RSAPrivateKey)  # its constructor can only make a new key
    try:
        key.__setstate__({"_private_key": PrivateKey.FromString(path.read_bytes()).data})
    except (DecodeError, ValueError):
        raise SurefootError(
            f"{path} is not a peer's private key. Name a file that does not exist, to get a new "
            "identity there."
        ) from None
    return key
