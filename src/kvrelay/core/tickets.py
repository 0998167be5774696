"""A ticket says where a prompt's pages wait. It passes through the client, so it is signed."""

import base64
import hmac
import logging
import os
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvrelay.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

SECRET_VARIABLE = "KVRELAY_HANDOFF_SECRET"
SIGNATURE_BYTES = 32
_STRONG_SECRET_BYTES = 16
_PURPOSE = b"ticket 1"
"""Has the format's version, so that a ticket of another version is refused like a forged one."""
_CLOCK_SKEW_SECONDS = 300


class Endpoint(NamedTuple):
    host: str
    port: int


class Claim(msgspec.Struct, frozen=True, array_like=True):
    id: bytes
    senders: tuple[Endpoint, ...]
    """One for each tensor-parallel rank of the context server, in order."""
    expires_at: float

    @property
    def is_stale(self) -> bool:
        """Somebody else may have its addresses by now."""
        return time.time() > self.expires_at + _CLOCK_SKEW_SECONDS


class Signer:
    def __init__(self) -> None:
        self._secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
        if not self._secret:
            raise ConfigError(f"cache_transceiver_config needs {SECRET_VARIABLE}, the same on every server")

    def warn_if_weak(self) -> None:
        if len(self._secret) < _STRONG_SECRET_BYTES:
            log.warning("%s is short enough to be guessed from a ticket; try `openssl rand -hex 32`", SECRET_VARIABLE)

    def seal(self, purpose: bytes, data: bytes) -> bytes:
        """What is sealed for one purpose does not open for another."""
        return hmac.digest(hmac.digest(self._secret, purpose, "sha256"), data, "sha256") + data

    def open(self, purpose: bytes, sealed: bytes) -> bytes:
        if not hmac.compare_digest(sealed, self.seal(purpose, sealed[SIGNATURE_BYTES:])):
            raise ValueError("the signature is wrong")
        return sealed[SIGNATURE_BYTES:]

    def claim(self, ticket: str) -> Claim:
        try:
            sealed = base64.b64decode(ticket, b"-_", validate=True)
            return msgspec.msgpack.decode(self.open(_PURPOSE, sealed), type=Claim)
        except ValueError:
            message = f"the hand-off ticket was not issued by a server that has this one's {SECRET_VARIABLE}"
            raise RequestError("disaggregated_params", message) from None


class TicketIssuer:
    def __init__(self, signer: Signer, senders: Sequence[Endpoint], timeout: float) -> None:
        self._signer, self._senders, self._timeout = signer, tuple(senders), timeout

    def issue(self) -> str:
        claim = Claim(secrets.token_bytes(16), self._senders, time.time() + self._timeout)
        return base64.urlsafe_b64encode(self._signer.seal(_PURPOSE, msgspec.msgpack.encode(claim))).decode()

    def check(self, ticket: str) -> None:
        self._signer.claim(ticket)
