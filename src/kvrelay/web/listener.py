"""The server's port, claimed before the model loads and opened after, and how many connections it takes."""

import ipaddress
import logging
import resource
import socket
from typing import Any

from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 1024


class Listener:
    """Until `open`, connections are refused, so a health probe fails at once instead of hanging."""

    def __init__(self, host: str, port: int) -> None:
        try:
            self._socket = _bind(host, port)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
        host, port = self._socket.getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def warn_if_unguarded(self, api_key: str | None) -> None:
        if not api_key and not ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback:
            log.warning("listening on %s with no API key: anyone who can reach it can use it", self.address)

    def is_at(self, host: str, port: int) -> bool:
        """Whether a connection to there would surely come here."""
        own_host, own_port = self._socket.getsockname()[:2]
        try:
            found = socket.getaddrinfo(host, port, self._socket.family) if port == own_port else []
        except OSError:
            return False
        own, addresses = ipaddress.ip_address(own_host), (ipaddress.ip_address(each[4][0]) for each in found)
        return any(address == own or (own.is_unspecified and address.is_loopback) for address in addresses)

    def open(self) -> socket.socket:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # connections inherit it, for a restart
        try:
            self._socket.listen()
        except OSError as error:
            raise ConfigError(f"cannot listen on {self.url}: {error.strerror}") from None
        return self._socket

    def close(self) -> None:
        self._socket.close()


def _bind(host: str, port: int) -> socket.socket:
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # IPv4 first, as `localhost` has both. The protocol matters too: asyncio sets TCP_NODELAY only if it is named.
    family, kind, protocol, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    try:
        _claim(bound, address)
    except OSError:
        bound.close()
        raise
    return bound


def _claim(bound: socket.socket, address: tuple[Any, ...]) -> None:
    # With SO_REUSEADDR, a second server could bind the port while this one loads. So it is set only if the last
    # server's connections still linger there.
    try:
        bound.bind(address)
    except OSError:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)


def max_connections(settings: Settings) -> int:
    return settings.max_batch_size + settings.max_queued_requests + SPARE_CONNECTIONS


def raise_file_limit() -> int:
    """Returns the new limit. The usual one, 1,024, would run out long before the queue does."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most
