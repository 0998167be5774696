"""Writes the middle of a streamed response straight to its connection."""

import asyncio

from uvicorn.protocols.http.h11_impl import RequestResponseCycle

SCOPE_KEY = "kvrelay.chunks"
_MAX_GATHERED_BYTES = 64 * 1024


class Chunks:
    """A short cut past the middleware and h11, which have no say in a chunk, and would take a fifth of a token's time.

    What is added in one turn of the event loop goes out in one write. So a server that falls behind needs less time for
    each token, and catches up.
    """

    def __init__(self, cycle: RequestResponseCycle) -> None:
        """For a response to HTTP/1.1 that has begun with no content-length, and so is chunked."""
        self._cycle, self._loop = cycle, asyncio.get_running_loop()
        self._gathered = bytearray()

    def add(self, data: bytes) -> bool:
        """False if the client is behind. Then `flush`, and send `data` the usual way, which waits for it."""
        if self._cycle.flow.write_paused or len(self._gathered) > _MAX_GATHERED_BYTES:
            return False
        if not self._gathered:
            self._loop.call_soon(self.flush)
        self._gathered += data
        return True

    def flush(self) -> None:
        if self._gathered and not self._cycle.transport.is_closing():
            self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(self._gathered), bytes(self._gathered)))
        self._gathered.clear()
