"""The limits that servers keep to, over HTTP and gRPC alike, and routers too."""

import resource

from kvrelay.config.settings import Settings

CLOSE_S = 5
"""How long clients have to read their last bytes, once a stopping server has no more to say."""
LINGER_S = 2
"""How long the health check reports a dead engine before the process exits."""
WRITE_TIMEOUT_S = 60
"""How long a client may read nothing, once its connection is full."""
SPARE_CONNECTIONS = 1024


def max_connections(settings: Settings) -> int:
    return settings.max_batch_size + settings.max_queued_requests + SPARE_CONNECTIONS


def raise_file_limit() -> int:
    """Returns the new limit. The usual one, 1,024, would run out long before the queue does."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most
