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


def record(sockets: Sequence[socket.socket], timeout_s: float, max_bytes: int) -> list[Recording]:
    """Until the other side has closed them all."""
    recordings = [Recording() for _ in sockets]
    deadline = time.monotonic() + timeout_s
    with selectors.DefaultSelector() as selector:
        for each, recording in zip(sockets, recordings, strict=True):
            selector.register(each, selectors.EVENT_READ, (each, recording.pieces))
        while selector.get_map():
            if (left_s := deadline - time.monotonic()) < 0:
                raise TimeoutError(f"the streams did not end within {timeout_s} s")
            for key, _ in selector.select(left_s):
                source, pieces = key.data
                if piece := source.recv(_READ_BYTES):
                    pieces.append((time.perf_counter(), piece))
                    max_bytes -= len(piece)
                else:
                    selector.unregister(source)
            if max_bytes < 0:
                raise ValueError("the streams are too long to keep in memory")
    return recordings
