"""What the loader and the saver share: how pages get between the cache and the store."""

from dataclasses import dataclass

from kvrelay.connector import CacheSpec, KvCacheLayout
from kvrelay.pool.background import Background
from kvrelay.pool.client import StoreClient
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.memory import PageMover, Staging


@dataclass(frozen=True, slots=True)
class TransferContext:
    client: StoreClient
    keys: KeySpace
    background: Background
    mover: PageMover
    spec: CacheSpec
    staging: Staging
    pages_per_call: int
    """Few enough bytes that a slow link still shows progress within the timeout."""
    in_place: KvCacheLayout | None
    """If set, the store reads and writes these KV pages themselves, where that is safe."""

    def address(self, page: int) -> int:
        assert self.in_place is not None
        return self.in_place.region.address + page * self.in_place.region.stride_bytes

    def count(self, direction: str, pages: int) -> None:
        self.client.counters.add(f"pages_{direction}", pages)
        self.client.counters.add(f"bytes_{direction}", pages * self.spec.page_bytes)
