"""How the whole blocks in a device's cache have changed. KV events are made of these."""

import msgspec

BlockName = tuple[int, int]
"""(layer group, the last 64 bits of the block's hash)"""


class Block(msgspec.Struct, array_like=True, frozen=True):
    group: int
    hash: int
    parent: int | None
    tokens: bytes
    """Of an `array("i")`."""
    window: int | None
    adapter: str | None
    tenant: str | None
    images: tuple[tuple[str, int], ...]
    """Of each that overlaps the block: its digest, and its start counted from the block's."""
    adapter_digest: bytes | None = None

    @property
    def name(self) -> BlockName:
        return self.group, self.hash


class CacheChanges(msgspec.Struct, array_like=True, frozen=True):
    removed: list[BlockName]
    stored: list[Block]


def short_hash(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[-8:])
