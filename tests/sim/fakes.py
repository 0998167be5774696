"""Memory and a store that deal in fingerprints. The KV of a token is a hash of all that came before it."""

import math
from collections import Counter
from functools import partial
from itertools import count

from kvrelay.engine.scheduler.images import MAX_IMAGES
from kvrelay.pool.stores.base import Location, Mapped, Read, StoreError, Write
from kvrelay.pool.stores.mooncake.master import LEASE_MS

VOCAB = 5
IMAGE_TOKEN = 4
GARBAGE = -1
_FIRST_SLOT = 1 << 50
"""Above real addresses, and below those of the caches."""


class Truth:
    """What one request gives with no cache at all."""

    def __init__(self, request, looks_ahead=False, context=0):
        self.request, params = request, request.params
        self.tokens, self.prints, state = [], [], len(request.cache_salt or "")
        digests = {image.start: image.digest[0] for image in request.images}
        for position in range(len(request.prompt) + params.max_tokens if params.max_tokens else context):
            token = request.prompt[position] if position < len(request.prompt) else state // 7 % VOCAB
            state = hash((state, token + VOCAB * digests.get(position, 0))) & 0xFFFFFFFFFFFF
            self.tokens.append(token)
            self.prints.append(state)
            if position >= len(request.prompt) and token in params.stop_token_ids:
                break
        self.reply = self.tokens[len(request.prompt) :]
        if looks_ahead:  # as a draft layer's KV does, which sees the next token's id and not its image
            pairs = zip(self.prints, self.tokens[1:], strict=False)
            self.prints = [*(hash(pair) & 0xFFFFFFFFFFFF for pair in pairs), GARBAGE]
        self._by_offset = {0: self.prints}

    def slot(self, position, group, rank):
        return self.prints[position] + group + 16 * rank

    def state(self, end, group, rank, size):
        """A page of the recurrent state after `end` tokens."""
        return [self.slot(end - 1, group, rank) if end else GARBAGE] * size

    def slots(self, start, end, group, rank):
        """Fewer than were asked for, if they reach beyond the reply."""
        offset = group + 16 * rank
        if offset not in self._by_offset:
            self._by_offset[offset] = [each + offset for each in self.prints]
        return self._by_offset[offset][start:end]


class Memory(dict):
    """By address: a page's slots, and then its seal."""

    def __init__(self, block):
        self._block = block

    def __missing__(self, address):
        page = self[address] = [GARBAGE] * (self._block + 1)
        return page


class FakeEncoder:
    """One rank's. An image takes `seconds()`."""

    def __init__(self, loop, seconds):
        self._loop, self.seconds = loop, seconds
        self.firsts, self._done_at = {}, {}
        self.begun = []
        self.seconds_for = lambda placeholders: 0.001 * placeholders

    def begin(self, key, data, first):
        assert key not in self.firsts and len(self.firsts) < MAX_IMAGES, "the encoder holds too much"
        self.firsts[key], self._done_at[key] = first, self._loop.time() + self.seconds()
        self.begun.append((*key, first))

    def is_done(self, key):
        return self._loop.time() >= self._done_at[key]

    def drop(self, key):
        del self.firsts[key], self._done_at[key]

    def check(self, plan, *, may_wait=False):
        for chunk in plan.chunks:
            for image in chunk.images:
                if IMAGE_TOKEN in chunk.tokens[max(0, image.start - chunk.start) : image.end - chunk.start]:
                    key, behind = (
                        (chunk.request_id, image.start),
                        chunk.placeholders_behind * (image.start < chunk.start),
                    )
                    assert self.firsts.get(key, math.inf) <= behind, "a step lacks an image"
                    assert may_wait or self.is_done(key), "a step waits for an image"


class FakeMover:
    def __init__(self, page, memory, expected_by_seed, pool_seeds, taken_over=frozenset):
        """`taken_over()` gives the pages of loads that the model has been told to compute."""
        self._taken_over = taken_over
        self._page, self._memory, self._expected, self._pool_seeds = page, memory, expected_by_seed, pool_seeds

    def save(self, refs, seeds, targets):
        assert len({ref.page for ref in refs}) == len(refs), "a GPU writes the checksums of a whole batch at once"
        for index, (ref, seed) in enumerate(zip(refs, seeds, strict=True)):
            page = self._page(ref.page)
            assert page[:-1] == self._expected.get(seed, page[:-1]), "a page is saved with other content than its key's"
            page[-1] = hash((seed, *page[:-1]))
            if targets:
                self._memory[targets[index]][:] = page

    def load(self, refs, seeds, sources):
        pages = [ref.page for ref in refs]
        assert self._taken_over().isdisjoint(pages), "a load writes a page that the model has taken over"
        for number, source in zip(pages, sources or (), strict=False):
            self._page(number)[:] = self._memory[source]
        copies, seeds = map(self._page, pages), [self._pool_seeds.get(seed, seed) for seed in seeds]
        return [page[-1] == hash((seed, *page[:-1])) for page, seed in zip(copies, seeds, strict=True)]

    def wipe(self, addresses):
        for address in addresses:
            self._memory[address][:] = [GARBAGE] * len(self._memory[address])

    def make_empty(self, address, seed):
        slots = [0] * (len(self._memory[address]) - 1)
        self._memory[address][:] = [*slots, hash((seed, *slots))]


class FakePieceMover(FakeMover):
    """Copies land only when they are waited for or checked. Of a page's slots, each layer has every nth."""

    def __init__(self, world, base, *arguments):
        super().__init__(*arguments)
        self._world, self._base, self._link = world, base, []
        self.fault_rate = 0.0
        """Beyond the store's."""
        self.stages_spoiled = Counter()
        """By the first layer that their first piece has."""

    def queue_pieces(self, targets, sources, sizes):
        """A batch may be refused halfway, and a source may be overwritten until its copy lands."""
        pieces = list(zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True))
        self._link.append(pieces)
        if self._fault():
            raise RuntimeError("cannot copy pages")
        return partial(self._land, pieces)

    def load(self, refs, seeds, sources):
        while self._link:
            self._land(self._link[0])
        return super().load(refs, seeds, sources)

    def _fault(self):
        return self._world.rng.random() < self.fault_rate + self._world.store.fault_rate

    def _land(self, last):
        spec = self._world.spec
        while any(batch is last for batch in self._link):
            for target, source, size in self._link.pop(0):
                number, offset = divmod(target - self._base, spec.page_stride_bytes)
                page, stored = self._page(number), self._memory[source - offset]
                first, end = (at * spec.layers_per_page // spec.head_bytes for at in (offset, offset + size))
                if self._fault():
                    stored[:-1] = [GARBAGE] * spec.tokens_per_block
                    self.stages_spoiled[first] += 1
                for slot in range(spec.tokens_per_block):
                    page[slot] = stored[slot] if first <= slot % spec.layers_per_page < end else page[slot]
                page[-1] = stored[-1] if offset + size == spec.page_bytes else page[-1]


class FakeStore:
    """Has every fault that Mooncake has, each with the chance `fault_rate`."""

    def __init__(self, rng, loop, memory, page_bytes, capacity=10**6):
        self._rng, self._loop, self._memory, self._page_bytes, self._capacity = rng, loop, memory, page_bytes, capacity
        self.fault_rate = 0.0
        self.latency = 0.0002
        self.objects = {}
        self.reads = 0
        self._leased_until = {}
        self._slots = count(_FIRST_SLOT, page_bytes)

    def delay(self):
        return self._rng.choice((0.05, 1.0, 8.0)) if self.fault(0.2) else self.latency

    def contains(self, keys):
        self._maybe_break()
        self._lease(keys)
        return [key in self.objects or self.fault() for key in keys]

    def locate(self, keys):
        self._maybe_break()
        self._lease(keys)
        return [self._locate(key) if key in self.objects else None for key in keys]

    def find_mapped(self, keys, size):
        self._maybe_break()
        self._lease(keys)
        return Mapped([self._map(key) if key in self.objects and not self.fault(0.1) else 0 for key in keys])

    def read(self, keys, addresses, size):
        self.reads += len(keys)
        return [self._read(key, address) for key, address in zip(keys, addresses, strict=True)]

    def write(self, pages, size):
        self._maybe_break()
        return [self._write(page) for page in pages]

    def keep(self, keys, priority):
        self._maybe_break()

    def remove(self, keys):
        for key in keys:
            self.objects.pop(key, None)

    def evict_unleased(self):
        """What other writers would do to a full pool."""
        now = self._loop.time()
        self.remove([key for key in self.objects if self._leased_until.get(key, now) <= now])

    def register(self, address, size):
        pass

    def close(self, *, in_use):
        pass

    def _lease(self, keys):
        until = self._loop.time() + LEASE_MS / 1000
        for key in keys:
            if key in self.objects:
                self._leased_until[key] = until

    def fault(self, share=1.0):
        """`share` is small for faults that trip the breaker, or the pool would seldom be in use."""
        return self._rng.random() < self.fault_rate * share

    def _maybe_break(self):
        """A page vanishes, or gets another's bytes, or the call fails."""
        if self.objects and self.fault():
            del self.objects[self._rng.choice(list(self.objects))]
        if self.objects and self.fault():
            self.objects[self._rng.choice(list(self.objects))] = self._rng.choice(list(self.objects.values()))
        if self.fault(0.1):
            raise StoreError("unreachable")

    def _locate(self, key):
        return Location(self._page_bytes - self.fault(0.2), peer=str(int(key[-1], 16) % 2 if self.fault_rate else 0))

    def _map(self, key):
        """Its slot may be given to another page at any time."""
        address = next(self._slots)
        self._memory[address][:] = self.objects[key]
        if self.fault():
            other = list(self._rng.choice(list(self.objects.values())))
            self._loop.call_later(self._rng.choice((0, 0.001, 0.003)), self._memory.__setitem__, address, other)
        return address

    def _read(self, key, address):
        if key not in self.objects:
            return Read.MISSING
        content = self.objects[key]

        def arrive():
            self._memory[address][:] = content

        if self.fault():
            self._loop.call_later(self._rng.choice((0.001, 0.02, 1.0)), arrive)
            return Read.FAILED
        arrive()
        return Read.DONE

    def _write(self, page):
        if self.fault():
            return self._rng.choice((Write.NO_ROOM, Write.DECLINED, Write.FAILED))
        self.objects.setdefault(page.key, tuple(self._memory[page.address]))
        if len(self.objects) > self._capacity:
            del self.objects[next(iter(self.objects))]
        return Write.DONE
