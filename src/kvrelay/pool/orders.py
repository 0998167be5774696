"""All that the deciding half tells the worker half. These are plain values, so they can cross to another process."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.connector import PageSave, PrefixLoad
from kvrelay.core.retention import Retention


class UsedPrefix(NamedTuple):
    """Of a request that has ended."""

    block_hashes: tuple[bytes, ...]
    num_tokens: int
    retention: Retention | None = None
    tenant: str | None = None
    snapshot_at: int = 0
    """As in `ConnectorRequest`."""


@dataclass(frozen=True, slots=True)
class PoolOrders:
    """The first four are those of a `SchedulerOutput`."""

    prefix_loads: tuple[PrefixLoad, ...] = ()
    saves: tuple[PageSave, ...] = ()
    pages_wanted: int = 0
    blocking_saves: tuple[int, ...] = ()
    renewals: tuple[UsedPrefix, ...] = ()
    """To be marked as used in the store, once the saves so far are written."""
