"""Lets any thread end the engine's wait for commands."""

import socket
from contextlib import suppress


class Doorbell:
    """Readable from the first `ring` until `clear`."""

    def __init__(self) -> None:
        self._inside, self._outside = socket.socketpair()
        for end in (self._inside, self._outside):
            end.setblocking(False)

    def fileno(self) -> int:
        return self._inside.fileno()

    def ring(self) -> None:
        with suppress(BlockingIOError):  # it is full of earlier rings
            self._outside.send(b"\0")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._inside.recv(4096)
