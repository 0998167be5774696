"""Builds a conversation's messages from the blocks or items that an API lists them as."""

import base64
from collections.abc import Iterable
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.server.conversation import MAX_MESSAGES, MAX_PARTS_AND_CALLS, Breakpoint
from kvrelay.server.fields import JsonObject

_PACKED = "kvrelay:"
_LISTS_OF_PARTS = ("content", "output", "summary", "source", "tools")


class Transcript:
    """Neighbours of one role become one message, since many templates want turns to alternate."""

    def __init__(self) -> None:
        self._messages: list[JsonObject] = []
        """Texts and thoughts are lists of pieces here, since joining thousands one by one would take seconds."""
        self.breakpoints: list[Breakpoint] = []

    def messages(self) -> list[JsonObject]:
        return list(map(_with_pieces_joined, self._messages))

    def turn(self, role: str) -> None:
        """What is added next belongs to this role."""
        role = "system" if role == "developer" else role
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})

    def result(self, call_id: str | None) -> None:
        """What is added next is the result of this call."""
        self._messages.append({"role": "tool", "content": [], **({"tool_call_id": call_id} if call_id else {})})

    def text(self, text: str) -> None:
        message = self._messages[-1]
        if "tool_calls" in message and message["content"] and "text" in message["content"][-1]:
            message["content"][-1]["text"].append(text)  # the model wrote one text, around its calls
        elif text:
            message["content"].append({"type": "text", "text": [text]})

    def image(self, url: str) -> None:
        self._messages[-1]["content"].append({"type": "image_url", "image_url": url})

    def thought(self, text: str) -> None:
        self.turn("assistant")
        if text:
            self._messages[-1].setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | JsonObject) -> None:
        self.turn("assistant")
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._messages[-1].setdefault("tool_calls", []).append(call)

    def keep(self, ttl_ms: int) -> None:
        """Keep the KV of all that has been added so far."""
        parts = len(self._messages[-1]["content"]) if self._messages else 0
        self.breakpoints.append(Breakpoint(max(0, len(self._messages) - 1), parts, ttl_ms))


def _with_pieces_joined(message: JsonObject) -> JsonObject:
    parts = [part | {"text": "".join(part["text"])} if "text" in part else part for part in message["content"]]
    thought = {"reasoning_content": "\n".join(message["reasoning_content"])} if "reasoning_content" in message else {}
    return message | {"content": parts} | thought


def pack_thought(text: str) -> str:
    """For a field that clients send back unread. It is encoded and not encrypted, so that any server can read it."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_thought(packed: str) -> str:
    """Empty for another provider's, which means nothing to this model."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


def count_first(field: str, entries: Any) -> Any:
    """pydantic would make an object of each part before anything counted them, which takes seconds."""
    if not isinstance(entries, list):
        return entries
    if len(entries) > MAX_MESSAGES:
        raise RequestError(field, f"{field} may have at most {MAX_MESSAGES} entries")
    level, count = entries, 0
    while level := list(_parts_of(level)):
        if (count := count + len(level)) > MAX_PARTS_AND_CALLS:
            raise RequestError(field, f"{field} may have {MAX_PARTS_AND_CALLS} parts in all")
    return entries


def _parts_of(entries: Iterable[object]) -> Iterable[object]:
    for value in (each.get(key) for each in entries if isinstance(each, dict) for key in _LISTS_OF_PARTS):
        if isinstance(value, list | dict):
            yield from value if isinstance(value, list) else [value]
