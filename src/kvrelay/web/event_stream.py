"""Reads a server's stream of server-sent events, in whatever pieces it arrives."""

from kvrelay.system.sizes import format_size
from kvrelay.web.errors import HttpError


class EventReader:
    """Each `data:` line is one event, as OpenAI-compatible servers write them. Other lines are passed over."""

    def __init__(self, max_event_bytes: int) -> None:
        self.is_done = False
        """Whether `[DONE]` has come. A stream that ends without it has broken off."""
        self._max_event_bytes = max_event_bytes
        self._unfinished = bytearray()

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes, up to `[DONE]`."""
        self._unfinished += piece
        check_reply_size(self._unfinished, self._max_event_bytes)
        if b"\n" not in piece:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        events = []
        for data in (bytes(line[5:].strip()) for line in lines if line.startswith(b"data:")):
            self.is_done |= data == b"[DONE]"
            if not self.is_done:
                events.append(data)
        return events


def check_reply_size(held: bytearray, max_bytes: int) -> None:
    if len(held) > max_bytes:
        raise HttpError(502, f"the server's reply is larger than {format_size(max_bytes)}")
