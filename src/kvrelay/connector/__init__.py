"""The public connector API. docs/connectors.md is the guide."""

from kvrelay.connector.halves import KvCacheConnectorScheduler, KvCacheConnectorWorker
from kvrelay.connector.values import (
    ASK_AGAIN,
    NO_OFFER,
    PATIENCE_SECONDS,
    ConnectorContext,
    ConnectorRequest,
    KvCacheLayout,
    LoadReport,
    Offer,
    PageSave,
    PrefixLoad,
    Region,
    SchedulerOutput,
    tenant_of,
)
from kvrelay.core.eviction import Priority
from kvrelay.core.layout import CacheSpec, LayerGroup, PageRef
from kvrelay.core.request import Source
from kvrelay.core.step import Chunk

__all__ = [
    "ASK_AGAIN",
    "NO_OFFER",
    "PATIENCE_SECONDS",
    "CacheSpec",
    "Chunk",
    "ConnectorContext",
    "ConnectorRequest",
    "KvCacheConnectorScheduler",
    "KvCacheConnectorWorker",
    "KvCacheLayout",
    "LayerGroup",
    "LoadReport",
    "Offer",
    "PageRef",
    "PageSave",
    "PrefixLoad",
    "Priority",
    "Region",
    "SchedulerOutput",
    "Source",
    "tenant_of",
]
