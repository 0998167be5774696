"""Numbers the cache's changes, and keeps what a subscriber needs to catch up."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.core.changes import Block, BlockName, CacheChanges

MAX_KEPT_CHANGES = 1 << 19
"""Blocks stored or removed, in all the batches that are kept."""


class Batch(NamedTuple):
    """Its parts apply in this order."""

    number: int
    time: float
    clears: bool
    removed: list[BlockName]
    stored: list[Block]

    @property
    def num_changes(self) -> int:
        return len(self.removed) + len(self.stored)


class EventLog:
    """Safe to use from any thread. Several attention-DP owners appear as one cache, as they have one address."""

    def __init__(self, max_batches: int) -> None:
        self.on_batch: Callable[[Batch], None] = lambda batch: None
        self._max_batches, self._num_changes = max_batches, 0
        self._batches = deque([Batch(0, time.time(), True, [], [])])  # whatever an earlier server here held is gone
        self._blocks: dict[BlockName, Block] = {}
        self._copies: Counter[BlockName] = Counter()
        self._adapters: Mapping[str, bytes] = {}
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        """Held through `on_batch`, so that batches are published one at a time and in order."""

    def add(self, changes: CacheChanges) -> None:
        with self._writing:
            with self._lock:
                removed = [block.name for block in self._shown(filter(None, map(self._remove, changes.removed)))]
                clears = bool(removed) and not self._blocks
                batch = self._append(clears, removed, self._shown(filter(self._store, changes.stored)))
            if batch:
                self.on_batch(batch)

    def name_adapters(self, digests: Mapping[str, bytes]) -> None:
        """Subscribers know an adapter by its name, so they see a block only while some name leads to its weights."""
        with self._writing:
            with self._lock:
                blocks = [block for block in self._blocks.values() if block.adapter_digest]
                before = {block.name: block.adapter for block in self._shown(blocks)}
                self._adapters = digests
                after = {block.name: block for block in self._shown(blocks)}
                removed = [name for name in before if name not in after or after[name].adapter != before[name]]
                stored = {name: block for name, block in after.items() if before.get(name) != block.adapter}
                batch = self._append(False, removed, list(_parents_first(stored)))
            if batch:
                self.on_batch(batch)

    def since(self, number: int) -> list[Batch] | None:
        """The batches from `number` on. None if they are no longer kept, or the number is an earlier server's."""
        with self._lock:
            count = self._batches[-1].number + 1 - number
            return list(islice(reversed(self._batches), count))[::-1] if 0 <= count <= len(self._batches) else None

    def snapshot(self) -> Batch:
        """Stands for all batches so far."""
        with self._lock:
            number, blocks, adapters = self._batches[-1].number, self._blocks.copy(), self._adapters
        return Batch(number, time.time(), True, [], _as_named(_parents_first(blocks), adapters))

    def _shown(self, blocks: Iterable[Block]) -> list[Block]:
        return _as_named(blocks, self._adapters)

    def _append(self, clears: bool, removed: list[BlockName], stored: list[Block]) -> Batch | None:
        if not (removed or stored):
            return None
        batch = Batch(self._batches[-1].number + 1, time.time(), clears, [] if clears else removed, stored)
        self._keep(batch)
        return batch

    def _store(self, block: Block) -> bool:
        self._copies[block.name] += 1
        self._blocks.setdefault(block.name, block)
        return self._copies[block.name] == 1

    def _remove(self, name: BlockName) -> Block | None:
        """The block, if that was its last copy."""
        self._copies[name] -= 1
        if self._copies[name]:
            return None
        del self._copies[name]
        return self._blocks.pop(name)

    def _keep(self, batch: Batch) -> None:
        batches = self._batches
        while batches and (len(batches) >= self._max_batches or self._num_changes > MAX_KEPT_CHANGES):
            self._num_changes -= batches.popleft().num_changes
        batches.append(batch)
        self._num_changes += batch.num_changes


def runs(blocks: Iterable[Block]) -> list[list[Block]]:
    """Each is of one layer group, and each block in it follows the one before."""
    found: list[list[Block]] = []
    for block in sorted(blocks, key=attrgetter("group")):
        if found and found[-1][-1].name == (block.group, block.parent):
            found[-1].append(block)
        else:
            found.append([block])
    return found


def by_group(names: Iterable[BlockName]) -> dict[int, list[int]]:
    hashes: dict[int, list[int]] = {}
    for group, block_hash in names:
        hashes.setdefault(group, []).append(block_hash)
    return hashes


def attention_kind(block: Block) -> str:
    """As vLLM names it."""
    return "full_attention" if block.window is None else "sliding_window"


def extra_keys(block: Block) -> list[str | tuple[str, int]]:
    """vLLM sends the salt itself. We send its digest, since whoever knows a salt can use and delete its pages."""
    return [key for key in (block.adapter, *block.images, block.tenant if block.parent is None else None) if key]


def _as_named(blocks: Iterable[Block], adapters: Mapping[str, bytes]) -> list[Block]:
    """Each under a name that its adapter's weights have now. Those whose weights have none are left out."""
    names, named = {digest: name for name, digest in adapters.items()}, []
    for block in blocks:
        if block.adapter_digest is None or adapters.get(block.adapter or "") == block.adapter_digest:
            named.append(block)
        elif block.adapter_digest in names:
            named.append(replace(block, adapter=names[block.adapter_digest]))
    return named


def _parents_first(blocks: dict[BlockName, Block]) -> Iterator[Block]:
    """Routers drop a block whose parent they do not know yet. This empties `blocks`."""
    for name in list(blocks):
        chain, block = [], blocks.pop(name, None)
        while block:
            chain.append(block)
            block = None if block.parent is None else blocks.pop((block.group, block.parent), None)
        yield from reversed(chain)
