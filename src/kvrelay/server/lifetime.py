"""The limits that servers keep to, over HTTP and gRPC alike, and routers too."""

import asyncio
import resource
from collections.abc import Callable

from kvrelay.config.settings import Settings

GRACE_S = 5
"""How long open requests may run on after a signal."""
CLOSE_S = GRACE_S + 2
"""When connections are closed, for clients that do not even read their error."""
LINGER_S = 2
"""How long the health check reports a dead engine before the process exits."""
WRITE_TIMEOUT_S = 60
"""How long a client may read nothing, once its connection is full."""
SPARE_CONNECTIONS = 1024
STOP_REASON = "the server is shutting down"


def max_connections(settings: Settings) -> int:
    return settings.max_batch_size + settings.max_queued_requests + SPARE_CONNECTIONS


def raise_file_limit() -> int:
    """Returns the new limit. The usual one, 1,024, would run out long before the queue does."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def after_grace(end_requests: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(GRACE_S, end_requests)
