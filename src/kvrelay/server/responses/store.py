"""The responses that this server remembers, for `previous_response_id` and `GET`."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.errors import RequestError
from kvrelay.system.sizes import format_size
from kvrelay.web.response_ids import ResponseId

BYTES_PER_ITEM = 256
"""About what Python's objects take beside the JSON."""


@dataclass(frozen=True, slots=True)
class Stored:
    """All of it is JSON."""

    response: bytes
    inputs: tuple[bytes, ...]
    """With those of all earlier turns, so that it outlives their responses."""
    outputs: dict[str, bytes]
    """By id."""

    @property
    def size(self) -> int:
        return sum(len(each) + BYTES_PER_ITEM for each in (self.response, *self.inputs, *self.outputs.values()))


class ResponseStore:
    """Forgets the least recently used past `max_bytes`. Only the salt that stored one finds it. For the event loop."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._server = ResponseId.new_server()
        self._entries: OrderedDict[tuple[str | None, str], Stored] = OrderedDict()
        self._bytes = 0

    def new_id(self, previous: str | None) -> ResponseId:
        return ResponseId.new(self._server, ResponseId.within(previous))

    def put(self, salt: str | None, response_id: str, stored: Stored) -> bool:
        """False if it is larger than the store."""
        if (size := stored.size) > self.max_bytes:
            return False
        self._entries[salt, response_id] = stored
        self._bytes += size
        while self._bytes > self.max_bytes:
            self.delete(*next(iter(self._entries)))
        return True

    def get(self, salt: str | None, response_id: str) -> Stored | None:
        if stored := self._entries.get((salt, response_id)):
            self._entries.move_to_end((salt, response_id))
        return stored

    def delete(self, salt: str | None, response_id: str) -> None:
        self._bytes -= self._entries.pop((salt, response_id)).size

    def items(self, salt: str | None, ids: Iterable[str], max_bytes: int) -> dict[str, list[bytes]]:
        """For those that it has. A response's id stands for its whole conversation, and an item's for that item."""
        found, size = {}, 0
        for each in ids:
            if (items := self._items(salt, each)) is not None:
                found[each] = items
                if (size := size + sum(map(len, items))) > max_bytes:
                    raise RequestError("input", f"the stored items are larger than {format_size(max_bytes)} together")
        return found

    def _items(self, salt: str | None, given: str) -> list[bytes] | None:
        response_id = str(ResponseId.within(given))
        if (stored := self.get(salt, response_id)) is None:
            return None
        if given == response_id:
            return [*stored.inputs, *stored.outputs.values()]
        return [stored.outputs[given]] if given in stored.outputs else None
