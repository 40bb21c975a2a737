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
from pathlib import Path
from typing import Any

from hivemind.proto.auth_pb2 import AccessToken
from hivemind.utils.auth import TokenAuthorizerBase

from surefoot.errors import SurefootError

log = logging.getLogger("surefoot")

_SECRET_BYTES = 32
_SECRET = re.compile(rb"surefoot-invitation-([0-9a-f]{64})")


def secret_in(path: Path, *, founding: bool) -> bytes:
    """The invitation's secret. The peer that founds a swarm makes the file if it is missing."""
    try:
        if founding and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
                new.write(f"surefoot-invitation-{secrets.token_hex(_SECRET_BYTES)}\n")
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
