"""The ids of stored responses and of their items. They are opaque to clients, but the router reads them."""

import re
import secrets
from typing import Any, NamedTuple, Self

STORED_ITEMS_ROUTE = "/stored_items"
"""Where the router asks a server what some ids stand for."""

_ID = re.compile(r"[a-z]{2,4}_([0-9a-f]{8})([0-9a-f]{12})([0-9a-f]{28})([0-9]{0,6})")


class ResponseId(NamedTuple):
    server: str
    """Names the process that stores the response."""
    chain: str
    """The same for all responses that follow one another by `previous_response_id`."""
    secret: str

    @staticmethod
    def new_server() -> str:
        return secrets.token_hex(4)

    @classmethod
    def new(cls, server: str, previous: Self | None) -> Self:
        return cls(server, previous.chain if previous else secrets.token_hex(6), secrets.token_hex(14))

    @classmethod
    def within(cls, given: object) -> Self | None:
        """From a response's id, or from that of one of its output items."""
        found = _ID.fullmatch(given) if isinstance(given, str) else None
        return cls(found[1], found[2], found[3]) if found else None

    def __str__(self) -> str:
        return f"resp_{''.join(self)}"

    def of_item(self, kind: str, index: int) -> str:
        return f"{kind}_{''.join(self)}{index}"


def item_type(item: dict[str, Any]) -> object:
    """An input item may leave it out, if it is a message or a reference."""
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
