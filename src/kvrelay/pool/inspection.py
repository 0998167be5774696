"""What an operator can learn of a pool without a model, and the check of a stored page."""

from collections.abc import Iterator
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from kvrelay.core.layout import CHECKSUM_BYTES
from kvrelay.kernels.checksum import bindings, weighted_sums
from kvrelay.pool.keys import checksum_seed

Page = NDArray[np.uint8]

_MAX_HEADS = 256
_WORD_BYTES = 4


class ModelPages(BaseModel):
    """The pages of one layer group of one model, on one rank. Keys are digests, so no pool knows a model's name."""

    key_prefix: str
    pages: int
    bytes: int | None = None


class Status(BaseModel):
    """None stands for what this kind of store does not know."""

    store: Literal["folder", "mooncake"]
    pages: int
    used_bytes: int
    max_bytes: int | None
    members: int | None
    models: list[ModelPages]
    oldest_seconds: float | None = None
    newest_seconds: float | None = None
    salts: int | None = None
    pinned_pages: int | None = None
    pinned_bytes: int | None = None
    kept_bytes: int | None = None
    notes: list[str] = []


class Verification(BaseModel):
    checked_pages: int
    damaged_keys: list[str]


class Deletion(BaseModel):
    deleted_pages: int
    notes: list[str] = []


class Inspectable(Protocol):
    def status(self) -> Status: ...

    def read_pages(self) -> Iterator[tuple[str, Page | None]]:
        """Each page with its key. None is for one that is listed, and cannot be read."""
        ...

    def delete_all(self) -> Deletion: ...

    def delete_tenant(self, tenant: str) -> Deletion: ...


def key_prefix(key: str) -> str:
    return key.rpartition("-")[0]


def verify(pool: Inspectable) -> Verification:
    heads: dict[str, int] = {}
    checked, damaged = 0, []
    for key, page in pool.read_pages():
        checked += 1
        # A page does not say how many heads it has. Only the right number makes its checksums agree.
        counts = [heads[key_prefix(key)]] if key_prefix(key) in heads else range(1, _MAX_HEADS + 1)
        if found := page is not None and next((count for count in counts if _is_sound(key, page, count)), 0):
            heads[key_prefix(key)] = found
        else:
            damaged.append(key)
    return Verification(checked_pages=checked, damaged_keys=damaged)


def _is_sound(key: str, page: Page, num_heads: int) -> bool:
    kv_bytes = page.size - num_heads * CHECKSUM_BYTES
    if kv_bytes <= 0 or kv_bytes % (num_heads * _WORD_BYTES):
        return False
    expected = weighted_sums(page[:kv_bytes], num_heads) + bindings([checksum_seed(key)], num_heads)[0]
    return expected.tobytes() == page[kv_bytes:].tobytes()
