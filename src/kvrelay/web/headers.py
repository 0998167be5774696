"""Headers that servers and the router both read."""

CONVERSATION_HEADERS = ("x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id")
"""The first of these names a request's conversation, unless its body does."""


def as_utf8(header: str) -> str:
    """So that a label means the same in a header as in the body. Bytes that are not UTF-8 become lone surrogates."""
    return header.encode("latin-1").decode(errors="surrogateescape")
