"""What a ZeroMQ endpoint in the settings means."""

_PRIVATE = ("tcp://127.", "tcp://[::1]", "ipc://")
_EVERY_INTERFACE = ("tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:")


def listens_on(endpoint: str) -> bool:
    """To any other address the publisher connects, as vLLM's does."""
    return endpoint.startswith(_PRIVATE + _EVERY_INTERFACE)


def is_private(endpoint: str) -> bool:
    return endpoint.startswith(_PRIVATE)
