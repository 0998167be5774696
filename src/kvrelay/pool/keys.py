"""A key names everything that shaped a page's bytes. docs/format.md is the definition."""

from hashlib import sha256
from typing import NamedTuple

from kvrelay.connector import ConnectorContext
from kvrelay.core.hashing import digest

FORMAT_VERSION = 1
EPOCH = 1
"""Raised only by a release that fixes wrong KV: no checksum can reveal bytes that were wrong when computed."""


class PageName(NamedTuple):
    key: str
    block_id: str
    """Shared by all pages of the block, so that a store can evict them together."""


class KeySpace:
    def __init__(self, context: ConnectorContext, namespace: str | None, model_key: str | None) -> None:
        spec = context.spec
        model = digest(
            format=FORMAT_VERSION,
            epoch=EPOCH,
            namespace=namespace,
            model_key=model_key,
            model=context.model_fingerprint,
            dtype=spec.dtype,
            tokens_per_block=spec.tokens_per_block,
        )
        self._block_prefix = _prefix(model)
        self._page_prefixes = [
            _prefix(
                digest(
                    model=model,
                    layers=",".join(map(str, group.layers)),
                    layers_per_page=spec.layers_per_page,
                    window=group.window,
                    sink_tokens=group.sink_tokens,
                    heads=f"0:{spec.num_kv_heads}",
                )
            )
            for group in spec.groups
        ]

    def key(self, group: int, block_hash: bytes) -> str:
        return self._page_prefixes[group] + block_hash.hex()

    def name(self, group: int, block_hash: bytes) -> PageName:
        return PageName(self.key(group, block_hash), self._block_prefix + block_hash.hex())


def checksum_seed(key: str) -> int:
    """Ties a page's checksums to its key, so that a sound page under the wrong key fails too."""
    return int.from_bytes(sha256(key.encode()).digest()[:8], "little")


def _prefix(identity: bytes) -> str:
    return f"kv{FORMAT_VERSION}-{identity[:16].hex()}-"
