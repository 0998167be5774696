"""What the loader and the saver share: how pages get between the cache and the store."""

from dataclasses import dataclass

from kvrelay.connector import KvCacheLayout
from kvrelay.pool.background import Background
from kvrelay.pool.client import StoreClient
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.memory import PageMover
from kvrelay.pool.staging import Staging


@dataclass(frozen=True, slots=True)
class Route:
    client: StoreClient
    keys: KeySpace
    background: Background
    mover: PageMover
    layout: KvCacheLayout
    staging: Staging
    pages_per_call: int
    """Few enough bytes that a slow link still shows progress within the timeout."""
    in_place: bool
    """The store reads and writes KV pages themselves, where that is safe."""

    def address(self, page: int) -> int:
        return self.layout.region.address + page * self.layout.region.stride_bytes

    def count(self, direction: str, pages: int) -> None:
        self.client.figures.add(f"pages_{direction}", pages)
        self.client.figures.add(f"bytes_{direction}", pages * self.layout.spec.page_bytes)
