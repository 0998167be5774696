"""Prompts with known answers, and a hand on their pages in Mooncake."""

import ctypes
from array import array
from contextlib import ExitStack

from kvrelay.core.hashing import BlockHashes
from tests.support.engines import BLOCK, LocalEngine
from tests.support.models import random_prompt, reference_tokens
from tests.support.mooncake import Master

BLOCKS = 6
TOKENS = 4
"""Few enough that the answer completes no further block."""
SHORT_SECONDS = 0.3
"""A timeout only for calls that will never be answered, since a busy machine can make any other as late."""


def joining(pool, segment_size="4MiB", **store):
    """The settings with which an engine joins a pool."""
    return {
        "kv_connector_config": {"mooncake_store": {"pool": pool and str(pool), "segment_size": segment_size, **store}}
    }


class SharedPool(ExitStack):
    """A master and engines for a whole module, since a Mooncake client takes two seconds to close."""

    def __init__(self, folder, *flags):
        super().__init__()
        self.master = Master(folder, *flags)
        self.callback(self.master.stop)
        self.master.start()

    def engine(self, model, cache=None, **store):
        engine = LocalEngine(model, cache, **joining(self.master.pool, **store))
        self.callback(engine.close)
        return engine


class Prompt:
    """One that no other test uses."""

    seeds = None
    """Set for each test, so that its prompts do not depend on which tests ran before it."""

    def __init__(self, model, blocks=BLOCKS):
        self.tokens = random_prompt(blocks * BLOCK + 3, next(self.seeds))
        self.expected = reference_tokens(model, self.tokens, TOKENS)
        self.whole = blocks * BLOCK
        self._hashes = BlockHashes(BLOCK, None)
        self._hashes.extend(array("I", self.tokens), self.whole)

    def from_pool(self, engine):
        """Checks the answer of an engine with an empty cache, and gives the number of tokens that the pool served."""
        engine.engine.reset_cache()
        answer = engine.generate(self.tokens, max_tokens=TOKENS)
        assert answer.tokens == self.expected
        assert answer.cached.total == answer.cached.pool
        assert engine.metric("pages_in_use") == 0
        return answer.cached.pool

    def keys(self, engine, group=0):
        return [engine.worker.keys.key(group, block_hash) for block_hash in self._hashes.whole]

    def stored(self, engine, group=0):
        return store_of(engine).contains(self.keys(engine, group))


class Growth:
    """How much an engine's counters have risen since now."""

    def __init__(self, engine):
        self._engine, self._before = engine, engine.engine.stats().values

    def __getitem__(self, name):
        return self._engine.metric(name) - self._before.get(name, 0)


def store_of(engine):
    return engine.engine._pool._connection.store._store  # inside the one that reads other sizes


def member_of(engine):
    return store_of(engine)._member


def segment_of(engine):
    return member_of(engine).config.local_hostname


def health(engine):
    return engine.engine.stats().pool


def read_page(engine, key):
    page = ctypes.create_string_buffer(engine.worker.context.spec.page_bytes)
    assert member_of(engine).store.batch_get_into([key], [ctypes.addressof(page)], [len(page)]) == [len(page)]
    return page.raw


def replace_page(engine, key, data, segments=None):
    """With one replica in each of `segments`. Data of None only removes it."""
    member, segments = member_of(engine), segments or [segment_of(engine)]
    assert member.store.batch_remove([key], True) == [0]
    if data is not None:
        page, placement = ctypes.create_string_buffer(data, len(data)), member.library.ReplicateConfig()
        placement.replica_num, placement.preferred_segments = len(segments), segments
        assert member.store.batch_put_from([key], [ctypes.addressof(page)], [len(data)], placement) == [0]


def locate_only_in_loads(monkeypatch, engine):
    """As a server of several ranks does."""
    monkeypatch.setattr(engine.engine._connector.scheduler.lookups, "_find_mapped", None)


def once_before(monkeypatch, engine, call, action):
    """Runs `action` just before the engine's next `locate` or `read`, so after its lookup has succeeded."""
    store, actions = store_of(engine), [action]
    original = getattr(store, call)

    def interrupted(*arguments):
        if actions:
            actions.pop()()
        return original(*arguments)

    monkeypatch.setattr(store, call, interrupted)
