"""The limits that a server keeps to, over HTTP and gRPC alike."""

import asyncio

from kvrelay.config.settings import Settings
from kvrelay.llm.client import EngineClient

GRACE_S = 5
"""How long open requests may run on after a signal."""
CLOSE_S = GRACE_S + 2
"""When connections are closed, for clients that do not even read their error."""
LINGER_S = 2
"""How long the health check reports a dead engine before the process exits."""
SPARE_CONNECTIONS = 1024


def max_connections(settings: Settings) -> int:
    return settings.max_batch_size + settings.max_queued_requests + SPARE_CONNECTIONS


def end_requests_after_grace(engine: EngineClient) -> None:
    asyncio.get_running_loop().call_later(GRACE_S, engine.end_requests, "the server is shutting down")
