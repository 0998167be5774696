"""Makes pages that were written under another tensor-parallel size look like our own."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvrelay.core.eviction import Priority
from kvrelay.core.layout import CHECKSUM_BYTES
from kvrelay.pool.keys import KeySpace
from kvrelay.pool.shards import overlapping, rebind, seed_from, spans
from kvrelay.pool.stores.base import Location, PageWrite, Read, Store, Write

_SAMPLES = 8


class _Piece(NamedTuple):
    key: str
    heads: range


class ReshardedStore:
    """Wraps a store. A key that it lacks is served from the stored pages that hold the same heads."""

    def __init__(self, store: Store, keys: KeySpace, head_bytes: int) -> None:
        self._store, self._keys, self._head_bytes = store, keys, head_bytes
        total = keys.total_heads
        self._unseen = {size for size in range(1, total + 1) if total % size == 0 and size != keys.size}
        self._seen: set[int] = set()
        """The other sizes that the pool has been found to have pages of."""
        self._scratch_lock = threading.Lock()

    def contains(self, keys: Sequence[str]) -> list[bool]:
        own = self._store.contains(keys)
        others = self._find([key for key, is_found in zip(keys, own, strict=True) if not is_found])
        return [is_found or key in others for key, is_found in zip(keys, own, strict=True)] if others else own

    def locate(self, keys: Sequence[str]) -> list[Location | None]:
        own = self._store.locate(keys)
        others = self._find([key for key, location in zip(keys, own, strict=True) if location is None])
        if not others:
            return own
        places = dict(zip(others, self._store.locate([pieces[0].key for pieces in others.values()]), strict=True))
        size = self._page_bytes(self._keys.heads)
        found = {key: Location(size, place.peer) for key, place in places.items() if place}
        return [location or found.get(key) for key, location in zip(keys, own, strict=True)]

    def read(self, keys: Sequence[str], addresses: Sequence[int], size: int) -> list[Read]:
        results = self._store.read(keys, addresses, size)
        others = self._find([key for key, result in zip(keys, results, strict=True) if result is Read.MISSING])
        return [
            self._assemble(key, others[key], address) if key in others else result
            for key, address, result in zip(keys, addresses, results, strict=True)
        ]

    def write(self, pages: Sequence[PageWrite], size: int) -> list[Write]:
        return self._store.write(pages, size)

    def keep(self, keys: Sequence[str], priority: Priority) -> None:
        pieces = self._find(list(keys)) if self._seen else {}
        self._store.keep([*keys, *(piece.key for each in pieces.values() for piece in each)], priority)

    def remove(self, keys: Sequence[str]) -> None:
        """A bad page of ours goes alone. For one that we lack, its pieces were at fault."""
        lacking = (
            [key for key, is_found in zip(keys, self._store.contains(keys), strict=True) if not is_found]
            if self._seen
            else []
        )
        self._store.remove([*keys, *(piece.key for pieces in self._find(lacking).values() for piece in pieces)])

    def register(self, address: int, size: int) -> None:
        self._store.register(address, size)

    def close(self, *, in_use: bool) -> None:
        self._store.close(in_use=in_use)

    def _find(self, keys: list[str]) -> dict[str, list[_Piece]]:
        """Those of `keys` whose every piece is stored under some one size."""
        keys = [key for key in keys if self._keys.is_page(key)]
        self._look_for_sizes(keys)
        found: dict[str, list[_Piece]] = {}
        for size in sorted(self._seen):
            wanted = {key: self._pieces(key, size) for key in keys if key not in found}
            stored = self._stored([piece.key for pieces in wanted.values() for piece in pieces])
            found |= {key: pieces for key, pieces in wanted.items() if all(piece.key in stored for piece in pieces)}
        return found

    def _look_for_sizes(self, keys: list[str]) -> None:
        """By a few samples, so that a miss in a pool of one size costs little more than before."""
        samples = keys[:_SAMPLES] + keys[_SAMPLES :: len(keys) // _SAMPLES + 1]
        sizes = {self._pieces(key, size)[0].key: size for size in self._unseen for key in samples}
        if new := {sizes[key] for key in self._stored(list(sizes))}:
            self._seen, self._unseen = self._seen | new, self._unseen - new  # replaced, since other threads read them

    def _stored(self, keys: list[str]) -> set[str]:
        return (
            {key for key, is_found in zip(keys, self._store.contains(keys), strict=True) if is_found} if keys else set()
        )

    def _pieces(self, key: str, size: int) -> list[_Piece]:
        ranges = overlapping(self._keys.heads_in(key), size, self._keys.total_heads).values()
        return [_Piece(self._keys.with_heads(key, heads), heads) for heads in ranges]

    def _assemble(self, key: str, pieces: list[_Piece], address: int) -> Read:
        for piece, place in zip(pieces, self._store.locate([piece.key for piece in pieces]), strict=True):
            size = self._page_bytes(piece.heads)
            if place is None or place.size != size:
                return Read.WRONG_SIZE if place else Read.MISSING
            if place.address:
                self._copy(piece, place.address, key, address)
                continue
            with self._scratch_lock:
                if (result := self._store.read([piece.key], [self._scratch.ctypes.data], size)[0]) is not Read.DONE:
                    return result
                self._copy(piece, self._scratch.ctypes.data, key, address)
        return Read.DONE

    def _copy(self, piece: _Piece, source: int, key: str, target: int) -> None:
        heads = self._keys.heads
        kv, checksums = spans(piece.heads, heads, self._head_bytes)
        for span in (kv, checksums):
            ctypes.memmove(target + span.target, source + span.source, span.size)
        seeds = seed_from(piece.key, -piece.heads.start), seed_from(key, -heads.start)
        rebind(target + checksums.target, checksums.size // CHECKSUM_BYTES, *seeds)

    def _page_bytes(self, heads: range) -> int:
        return len(heads) * (self._head_bytes + CHECKSUM_BYTES)

    @cached_property
    def _scratch(self) -> "np.ndarray[tuple[int], np.dtype[np.uint8]]":
        """Never freed, since a read that failed may write to it later. That can spoil a copy, but not its check."""
        memory = np.frombuffer(mmap.mmap(-1, self._page_bytes(range(self._keys.total_heads))), np.uint8)
        self._store.register(memory.ctypes.data, memory.size)
        return memory
