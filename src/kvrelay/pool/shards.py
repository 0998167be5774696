"""How heads move between pages that hold different ranges of them."""

from typing import NamedTuple

import numpy as np

from kvrelay.core.layout import CHECKSUM_BYTES, CHECKSUM_HEAD_STEP
from kvrelay.pool.keys import checksum_seed
from kvrelay.pool.stores.base import view

_MODULUS = 1 << 64


class Span(NamedTuple):
    """Offsets in bytes, each from the start of its page."""

    source: int
    target: int
    size: int


def heads_of(rank: int, size: int, total: int) -> range:
    return range(total // size * rank, total // size * (rank + 1))


def overlapping(heads: range, size: int, total: int) -> dict[int, range]:
    """The ranks of `size` that hold any of `heads`, and all the heads of each."""
    each = total // size
    return {rank: heads_of(rank, size, total) for rank in range(heads.start // each, (heads.stop - 1) // each + 1)}


def spans(source: range, target: range, head_bytes: int) -> tuple[Span, Span]:
    """The KV of the heads that both pages hold, and their checksums."""
    first, count = max(source.start, target.start), min(source.stop, target.stop) - max(source.start, target.start)
    behind_source, behind_target = first - source.start, first - target.start
    return (
        Span(behind_source * head_bytes, behind_target * head_bytes, count * head_bytes),
        Span(
            len(source) * head_bytes + behind_source * CHECKSUM_BYTES,
            len(target) * head_bytes + behind_target * CHECKSUM_BYTES,
            count * CHECKSUM_BYTES,
        ),
    )


def seed_from(key: str, first_head: int) -> int:
    """The seed for heads from `first_head` on, of a page that is named by `key` as if it held all heads."""
    return (checksum_seed(key) + first_head * CHECKSUM_HEAD_STEP) % _MODULUS


def rebind(address: int, count: int, old_seed: int, new_seed: int) -> None:
    """Tie checksums to another seed. They are sums, so the bytes need not be read, and any damage still shows."""
    if change := (new_seed - old_seed) % _MODULUS:
        np.frombuffer(view(address, count * CHECKSUM_BYTES), "<u8")[:] += np.uint64(change)
