"""A request's whole input: its own items, and the stored ones that it names."""

from collections.abc import Mapping, Sequence

import msgspec
from pydantic import TypeAdapter

from kvrelay.server.fields import JsonObject
from kvrelay.server.responses.body import ResponsesBody
from kvrelay.server.responses.items import Item, Reference, StoredItem
from kvrelay.server.transcript import count_first
from kvrelay.web.errors import HttpError
from kvrelay.web.response_ids import ResponseId

_ITEMS = TypeAdapter(list[StoredItem])
_GONE = "it was not stored, has another cache_salt, or has been deleted or forgotten"


def whole_input(body: ResponsesBody, found: Mapping[str, Sequence[bytes]]) -> list[Item]:
    """`found` is what this server's store has. It may be long, so this blocks."""
    decoded = {name: list(map(msgspec.json.decode, items)) for name, items in found.items()}
    count_first("input", [item for items in decoded.values() for item in items])
    known = {name: _ITEMS.validate_python(items) for name, items in decoded.items()} | body.stored_items
    items: list[Item] = []
    if (previous := body.previous_response_id) is not None:
        if previous not in known:
            message = f"Previous response with id {previous[:200]!r} not found: {_GONE}"
            raise HttpError(400, message, param="previous_response_id", code="previous_response_not_found")
        items += known[previous]
    for item in body.input:
        if isinstance(item, Reference) and item.id not in known:
            raise HttpError(404, f"Item with id {item.id[:200]!r} not found: {_GONE}", param="input")
        items += known[item.id] if isinstance(item, Reference) else [item]
    return items


def encoded(items: Sequence[Item], response_id: ResponseId) -> tuple[bytes, ...]:
    """Each gets an id if it has none, for a list of them to be read in pages."""

    def document(place: int, item: Item) -> JsonObject:
        return {"id": response_id.of_item("in", place), **item.model_dump(exclude_none=True)}

    return tuple(msgspec.json.encode(document(place, item)) for place, item in enumerate(items))


def not_found(response_id: str) -> HttpError:
    return HttpError(404, f"Response with id {response_id[:200]!r} not found: {_GONE}")
