"""A key names everything that shaped a page's bytes. docs/format.md is the definition."""

from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from kvrelay.connector import ConnectorContext
from kvrelay.core.hashing import digest

FORMAT_VERSION = 1
EPOCH = 1
"""Raised only by a release that fixes wrong KV: no checksum can reveal bytes that were wrong when computed."""
TENANT_MARK = "@"
"""In a store that records nothing of a page but its key, a salted page's key ends with this and its tenant."""


class PageName(NamedTuple):
    key: str
    block_id: str
    """Shared by all pages of the block, so that a store can evict them together."""


class KeySpace:
    """The keys of one rank, and the way from them to those of other ranks."""

    def __init__(
        self, context: ConnectorContext, namespace: str | None, model_key: str | None, *, names_tenants: bool = False
    ) -> None:
        self._names_tenants = names_tenants
        spec = self._spec = context.spec
        self.rank, self.num_ranks = context.rank, context.tensor_parallel_size
        self.size, self.heads = context.num_shards, context.heads
        self.total_heads = self.size * spec.num_kv_heads
        self._model = digest(
            format=FORMAT_VERSION,
            epoch=EPOCH,
            namespace=namespace,
            model_key=model_key,
            model=context.model_fingerprint,
            dtype=spec.dtype,
            tokens_per_block=spec.tokens_per_block,
        )
        self._block_prefix = _prefix(self._model)
        self._page_prefix = cache(self._make_page_prefix)
        ranks = [range(first, first + spec.num_kv_heads) for first in range(0, self.total_heads, spec.num_kv_heads)]
        groups = range(len(spec.groups))
        self._own_prefixes = [self._page_prefix(group, self.heads) for group in groups]
        self._shard_prefixes = [[self._page_prefix(group, heads) for heads in ranks] for group in groups]
        self._meanings = {self._page_prefix(group, heads): (group, heads) for group in groups for heads in ranks}

    def key(self, group: int, block_hash: bytes, tenant: str | None = None) -> str:
        key = self._own_prefixes[group] + block_hash.hex()
        return key + self._suffix(tenant) if tenant else key

    def name(self, group: int, block_hash: bytes, tenant: str | None = None) -> PageName:
        return PageName(self.key(group, block_hash, tenant), self._block_prefix + block_hash.hex())

    def on_all_ranks(self, pages: Iterable[tuple[int, bytes]], tenant: str | None = None) -> list[str]:
        """`size` keys for each (layer group, block hash)."""
        suffix = self._suffix(tenant)
        return [prefix + each.hex() + suffix for group, each in pages for prefix in self._shard_prefixes[group]]

    def at_all_sizes(self, pages: Iterable[tuple[int, bytes]], tenant: str | None = None) -> list[str]:
        """The keys that servers of any tensor-parallel size would give these pages."""
        total = self.total_heads
        widths = [width for width in range(1, total + 1) if total % width == 0]
        shards = [range(first, first + width) for width in widths for first in range(0, total, width)]
        suffix = self._suffix(tenant)
        return [self._page_prefix(group, heads) + each.hex() + suffix for group, each in pages for heads in shards]

    def whole(self, group: int, block_hash: bytes) -> str:
        """The key of all heads together, which is the same at every size."""
        return self._page_prefix(group, range(self.total_heads)) + block_hash.hex()

    def is_page(self, key: str) -> bool:
        """Whether `key` is that of some rank's page, as the next two require."""
        return key[: len(self._block_prefix)] in self._meanings

    def heads_in(self, key: str) -> range:
        return self._meanings[key[: len(self._block_prefix)]][1]

    def with_heads(self, key: str, heads: range) -> str:
        length = len(self._block_prefix)
        return self._page_prefix(self._meanings[key[:length]][0], heads) + key[length:]

    def _suffix(self, tenant: str | None) -> str:
        return TENANT_MARK + tenant if tenant and self._names_tenants else ""

    def _make_page_prefix(self, group: int, heads: range) -> str:
        layers = self._spec.groups[group]
        identity = digest(
            model=self._model,
            layers=",".join(map(str, layers.layers)),
            layers_per_page=self._spec.layers_per_page,
            window=layers.window,
            sink_tokens=layers.sink_tokens,
            heads=f"{heads.start}:{heads.stop}",
            latent=2 * self._spec.head_dim if self._spec.is_latent else None,
            shape=f"{layers.shape.kv_heads}x{layers.shape.head_dim}" if layers.shape else None,
        )
        return _prefix(identity)


def plain_key(key: str) -> str:
    """Without any tenant. It names the same page, since a block's hash covers the salt."""
    return key.partition(TENANT_MARK)[0]


def checksum_seed(key: str) -> int:
    """Ties a page's checksums to its key, so that a sound page under the wrong key fails too."""
    return int.from_bytes(sha256(plain_key(key).encode()).digest()[:8], "little")


def _prefix(identity: bytes) -> str:
    return f"kv{FORMAT_VERSION}-{identity[:16].hex()}-"
