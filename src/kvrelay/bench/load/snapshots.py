"""How much of a pool a workload leaves to a hybrid model's snapshots, as the store itself counts its pages."""

from collections import Counter

from kvrelay.bench.client import ServerClient
from kvrelay.config.load import load_pool_settings
from kvrelay.pool.config import FolderStoreConfig
from kvrelay.pool.stores.folder.admin import FolderAdmin
from kvrelay.pool.stores.mooncake.admin import MooncakeAdmin


class SnapshotBytes:
    """Enter it when the workload begins."""

    def __init__(self, pool: str, server: ServerClient) -> None:
        config, engine = load_pool_settings({"pool": pool}), server.engine
        self._admin = FolderAdmin(config.path) if isinstance(config, FolderStoreConfig) else MooncakeAdmin(config)
        block_bytes = engine["kv_bytes_per_token"] * server.block_tokens
        self._share_of_groups = block_bytes / (block_bytes + engine["snapshot_bytes"])
        self._before = Counter[str]()

    def __enter__(self) -> None:
        self._before = self._pages()

    def __exit__(self, *_: object) -> None:
        """Saves are still under way."""

    def over_attention(self) -> float | None:
        """All pages have one size. Keys do not say what a group holds, but only attention has a page for each block."""
        pages = self._pages()
        added = sorted((count - self._before[group] for group, count in pages.items()), reverse=True)
        attention = sum(added[: round(len(added) * self._share_of_groups)])
        return (sum(added) - attention) / attention if attention > 0 else None

    def _pages(self) -> Counter[str]:
        return Counter({each.key_prefix: each.pages for each in self._admin.status().models})
