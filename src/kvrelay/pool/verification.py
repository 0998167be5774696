"""Checks every stored page against its checksums, with no model."""

from pydantic import BaseModel

from kvrelay.core.layout import CHECKSUM_BYTES
from kvrelay.kernels.checksum import bindings, weighted_sums
from kvrelay.pool.inspection import Inspectable, Page, key_prefix
from kvrelay.pool.keys import checksum_seed

_MAX_HEADS = 256
_WORD_BYTES = 4


class Verification(BaseModel):
    checked_pages: int
    damaged_keys: list[str]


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
    return bool(expected.tobytes() == page[kv_bytes:].tobytes())
