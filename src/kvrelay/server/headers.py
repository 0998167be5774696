"""Headers that servers and the router both read."""

CONVERSATION_HEADERS = ("x-session-id", "x-correlation-id", "x-session-affinity", "x-multi-turn-session-id")
"""The first of these names a request's conversation, unless its body does."""
