"""The socket between rank 0 and another rank. It is also how each learns at once that the other has died."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

from kvrelay.errors import ConfigError, EngineError, KvRelayError

_SEND_TIMEOUT = struct.pack("ll", 300, 0)
_DATA, _STOPPED, _BAD_CONFIG, _FAILED = b"d", b"f", b"c", b"e"


class PeerStopped(EngineError):
    """The other end left in good order."""


class RankLink:
    def __init__(self, end: socket.socket, peer: str, on_lost: Callable[[Exception], None] | None) -> None:
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        self._socket, self._connection = end, Connection(end.dup().detach())
        self._peer, self._on_lost = peer, on_lost
        self._inbox: SimpleQueue[bytes | KvRelayError] = SimpleQueue()
        self.ending: KvRelayError | None = None
        self._reader = threading.Thread(target=self._read, name="kvrelay-rank-link", daemon=True)
        self._reader.start()

    def send(self, data: bytes) -> None:
        try:
            self._connection.send_bytes(_DATA + data)
        except OSError:
            self._reader.join(1)  # it may be about to learn why
            raise self.ending or EngineError(f"{self._peer} no longer takes messages") from None

    def receive(self, wait: float = 0) -> list[bytes]:
        messages: list[bytes] = []
        with suppress(Empty):
            while isinstance(message := self._inbox.get(timeout=0 if messages else wait), bytes):
                messages.append(message)
            self._inbox.put(message)
            if not messages:
                raise message
        return messages

    def announce_exit(self, error: Exception | None = None) -> None:
        """After this the other end's leaving is expected."""
        self._on_lost = None
        kind = _STOPPED if error is None else _BAD_CONFIG if isinstance(error, ConfigError) else _FAILED
        with suppress(OSError):
            self._connection.send_bytes(kind + str(error or "").encode(errors="replace"))

    def wait_for_end(self, seconds: float) -> None:
        self._reader.join(seconds)

    def close(self) -> None:
        self._on_lost = None
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join(1)
        self._connection.close()
        self._socket.close()

    def _read(self) -> None:
        ending = self.ending = self._read_until_end()
        self._inbox.put(ending)
        if self._on_lost and not isinstance(ending, PeerStopped):
            self._on_lost(ending)

    def _read_until_end(self) -> KvRelayError:
        try:
            while (message := self._connection.recv_bytes())[:1] == _DATA:
                self._inbox.put(message[1:])
        except (EOFError, OSError):
            return EngineError(f"{self._peer} has died")
        if message[:1] == _STOPPED:
            return PeerStopped(f"{self._peer} has stopped")
        kind = ConfigError if message[:1] == _BAD_CONFIG else EngineError
        return kind(f"{self._peer}: {message[1:].decode(errors='replace')}")
