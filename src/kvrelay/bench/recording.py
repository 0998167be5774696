"""Records what arrives on many sockets, and when, so that it can be parsed once nothing is being timed."""

import io
import selectors
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

_READ_BYTES = 64 * 1024


class Recording(io.RawIOBase):
    """What one socket received. It stands in for that socket in an `HTTPResponse`."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[float, bytes]] = deque()
        self.arrived_at = 0.0
        """Of the piece that was read last, by `time.perf_counter`."""

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, _READ_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self.pieces:
            return 0
        self.arrived_at, piece = self.pieces.popleft()
        buffer[: len(piece)] = piece[: len(buffer)]
        if len(piece) > len(buffer):
            self.pieces.appendleft((self.arrived_at, piece[len(buffer) :]))
        return min(len(piece), len(buffer))


def record(sockets: Sequence[socket.socket], events: int, timeout_s: float, max_bytes: int) -> list[Recording]:
    """Until each has brought so many server-sent events, or has been closed."""
    recordings, lacking = [Recording() for _ in sockets], dict.fromkeys(range(len(sockets)), events)
    deadline = time.monotonic() + timeout_s
    with selectors.DefaultSelector() as selector:
        for number, each in enumerate(sockets):
            selector.register(each, selectors.EVENT_READ, number)
        while lacking:
            if (left_s := deadline - time.monotonic()) < 0:
                raise TimeoutError(f"the streams did not end within {timeout_s} s")
            for key, _ in selector.select(left_s):
                piece = sockets[number := key.data].recv(_READ_BYTES)
                recordings[number].pieces.append((time.perf_counter(), piece))
                max_bytes -= len(piece)
                if not piece:
                    selector.unregister(key.fileobj)
                if (still := lacking.pop(number, 0) - piece.count(b"\n\n")) > 0 and piece:
                    lacking[number] = still
            if max_bytes < 0:
                raise ValueError("the streams are too long to keep in memory")
    return recordings
