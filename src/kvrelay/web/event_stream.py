"""Reads a server's stream of server-sent events, in whatever pieces it arrives."""

import re
from typing import NamedTuple

from kvrelay.system.sizes import format_size
from kvrelay.web.errors import HttpError

_NAME_LINE = re.compile(rb"event: ?([\w.:-]{1,200})\s*")


class Event(NamedTuple):
    data: bytes
    name: str | None = None


class EventReader:
    """Each `data:` line is one event, as LLM servers write them, and an `event:` line before it is its name."""

    def __init__(self, max_event_bytes: int, last_events: frozenset[str] = frozenset()) -> None:
        self.is_done = False
        """Whether `[DONE]` or one of `last_events` has come. A stream that ends without has broken off."""
        self._max_event_bytes = max_event_bytes
        self._last_events = last_events
        self._unfinished = bytearray()
        self._name: str | None = None

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        return [event.data for event in self.feed_named(piece)]

    def feed_named(self, piece: bytes) -> list[Event]:
        """Each event that `piece` completes, up to the stream's end. `[DONE]` is none."""
        self._unfinished += piece
        check_reply_size(self._unfinished, self._max_event_bytes)
        if b"\n" not in piece:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [event for line in lines if not self.is_done and (event := self._read(line))]

    def _read(self, line: bytearray) -> Event | None:
        if line.startswith(b"data:"):
            event, self._name = Event(bytes(line[5:].strip()), self._name), None
            self.is_done = event.data == b"[DONE]" or event.name in self._last_events
            return None if event.data == b"[DONE]" else event
        if named := _NAME_LINE.fullmatch(line):
            self._name = named[1].decode()
        elif not line.strip():
            self._name = None
        return None


def check_reply_size(held: bytearray, max_bytes: int) -> None:
    if len(held) > max_bytes:
        raise HttpError(502, f"the server's reply is larger than {format_size(max_bytes)}")
