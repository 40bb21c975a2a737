"""A members-only swarm. Its invitation is a file with a secret, which every member has a copy of.

hivemind's authorisation closes the DHT to all others. It does not cover the averagers, so those
serve only the peers that have signed in there.
"""

import hashlib
import hmac
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hivemind.proto.auth_pb2 import AccessToken
from hivemind.utils.auth import TokenAuthorizerBase

from surefoot.errors import SurefootError
from surefoot.strategies.swarm.identity import Identity, state_folder
from surefoot.strategies.swarm.options import SwarmOptions

log = logging.getLogger("surefoot")

_SECRET_BYTES = 32
_SECRET = re.compile(rb"surefoot-invitation-([0-9a-f]{64})")


def invitation_for(options: SwarmOptions, identity: Identity) -> Path | None:
    """The invitation that a peer is to use, which is None only in an open swarm.

    By default each swarm has its own, so that a member of one is not admitted to the user's next.
    A copy is kept under the id of each of the user's peers, where those who join by it look.
    """
    if options.open or options.invitation:
        return options.invitation
    own = _kept_for(identity.peer_id)
    if theirs := known_invitation(options.peers):
        _write(own, secret_in(theirs, founding=False))
    elif options.peers and not own.exists():
        raise SurefootError(
            "A swarm is members-only, and this user has no invitation for the one at "
            f"{options.peers[0]}. Ask a member for that file, and give it as the strategy's option "
            "invitation. If the swarm was started with open=true, give that option here too."
        )
    return own


def known_invitation(addresses: Iterable[str]) -> Path | None:
    """The default invitation of a peer that this user started, if one of the addresses is its."""
    kept = (_kept_for(address.rpartition("/")[2]) for address in addresses)
    return next((path for path in kept if path.exists()), None)


def _kept_for(peer_id: str) -> Path:
    return state_folder() / "invitations" / peer_id


def _write(path: Path, secret: bytes) -> None:
    """Whole or not at all, and for its owner's eyes only."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as new:
            new.write(f"surefoot-invitation-{secret.hex()}\n")
            new.flush()
            os.fsync(new.fileno())
        os.replace(new.name, path)
    except OSError as error:
        raise SurefootError(
            f"Cannot keep the invitation at {path}: {error.strerror}. Give the strategy's option "
            "invitation another path."
        ) from error


def secret_in(path: Path, *, founding: bool) -> bytes:
    """The invitation's secret. The peer that founds a swarm makes the file if it is missing."""
    try:
        if founding and not path.exists():
            _write(path, secrets.token_bytes(_SECRET_BYTES))
            # On a restart, a mistyped or relative path would lock the members out in silence.
            log.warning(
                "Made a new invitation, %s. No earlier one opens this swarm.", path.resolve()
            )
        with path.open("rb") as file:
            found = _SECRET.search(file.read(4096))
    except OSError as error:
        raise SurefootError(
            f"Cannot use the invitation {path}: {error.strerror}. To join, copy that file from a "
            "member of the swarm."
        ) from error
    if found is None:
        raise SurefootError(
            f"{path} is not an invitation. Copy one from a member, or to start a swarm, name a "
            "file that does not exist."
        )
    return bytes.fromhex(found[1].decode())


class Authorizer(TokenAuthorizerBase):
    """A token is a peer's public key, sealed with the secret. The secret is never sent."""

    def __init__(self, secret: bytes, key: Any) -> None:
        super().__init__(key)
        self._secret = secret

    async def get_token(self) -> AccessToken:
        key = self.local_public_key.to_bytes()
        return AccessToken(public_key=key, signature=self._seal(key))

    def is_token_valid(self, access_token: AccessToken) -> bool:
        return hmac.compare_digest(access_token.signature, self._seal(access_token.public_key))

    def does_token_need_refreshing(self, access_token: AccessToken) -> bool:
        return False

    def _seal(self, key: bytes) -> bytes:
        return hmac.digest(self._secret, key, hashlib.sha256)
