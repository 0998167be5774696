"""Servers made of the real scheduler, cache and pool connector, on fakes that share one clock and one store."""

import random
from collections import Counter
from itertools import count

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.pages import PagePool
from kvrelay.cache.table import Content
from kvrelay.config.connector import PoolConfig
from kvrelay.config.settings import Settings
from kvrelay.connector import CacheSpec, ConnectorContext, KvCacheLayout, LayerGroup, Region
from kvrelay.connector.protocol import join
from kvrelay.core.request import Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.engine import Engine
from kvrelay.pool.connector import Device, PoolScheduler, PoolWorker
from kvrelay.pool.keys import KeySpace, checksum_seed
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.transfer.cpu import pin
from tests.sim.clock import VirtualBackground, VirtualLoop
from tests.sim.fakes import VOCAB, FakeExecutor, FakeMover, FakeStore, Memory, Truth
from tests.support.engines import Answer, Driver


def make_spec(block=4, groups=((None, 0),)):
    """`groups` are (window, sink tokens)."""
    return CacheSpec(tuple(LayerGroup((i,), *group) for i, group in enumerate(groups)), block, 1, 2, "float32")


class World:
    def __init__(self, spec, seed=0, store_pages=10**6):
        self.spec, self.rng, self.loop = spec, random.Random(seed), VirtualLoop()
        self.context = ConnectorContext(spec, "simulated")
        self.memory = Memory(spec.tokens_per_block)
        self.store = FakeStore(self.rng, self.loop, self.memory, spec.page_bytes, store_pages)
        self.background = VirtualBackground(self.loop, self.store.delay, lambda: self.rng.choice((0.0001, 0.002)))
        self.keys = KeySpace(self.context, None, None)
        self.traits = ModelTraits(VOCAB, 1 << 20)
        self.servers = []
        self.truths = {}
        self.expected = {}
        """The slots of each whole page that any request could make, by (group, block hash)."""
        self.expected_by_seed = {}
        self._ids = count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.background.stop()
        self.loop.close()

    def add_server(self, pages=64, **options):
        self.servers.append(SimServer(self, pages, **options))
        return self.servers[-1]

    def make_request(self, prompt, max_tokens=4, stop_token_ids=(), reads_history=False, **fields):
        params = SamplingParams(
            max_tokens=max_tokens, stop_token_ids=stop_token_ids, presence_penalty=0.1 * reads_history
        )
        request = Request(next(self._ids), list(prompt), params, **fields)
        truth = self.truths[request.id] = Truth(request)
        size = self.spec.tokens_per_block
        whole = Content(Request(0, truth.tokens, params, request.cache_salt), size, self.traits)
        for block, block_hash in enumerate(whole.hashes.whole):
            for group in range(len(self.spec.groups)):
                slots = [value + group for value in truth.prints[block * size : (block + 1) * size]]
                self.expected[group, block_hash] = slots
                self.expected_by_seed[checksum_seed(self.keys.key(group, block_hash))] = slots
        return request

    def prompt(self, length):
        return self.rng.choices(range(VOCAB), k=length)


class SimServer(Driver):
    """`connector` is None, "pool", "tiers", or a function from the server to a pair of halves."""

    def __init__(self, world, pages, connector=None, pool=None, cache=None, spare=0, overlap=0.0, **settings):
        self.world, spec, clock = world, world.spec, world.loop.time
        cache = {"enable_partial_reuse": connector in (None, "tiers"), **(cache or {})}
        self.settings = Settings(model="simulated", kv_cache_config=cache, **settings)
        # Far above any real address, since staging's cells have real ones.
        region = Region((len(world.servers) + 1) << 60, spec.page_stride_bytes, pages + spare, None)
        self.executor = FakeExecutor(spec, region, world.memory, world.truths, lambda: world.rng.random() >= overlap)
        self.connector = None
        if connector:
            halves = connector(self) if callable(connector) else self.pool_halves(connector, pool, spare > 0)
            self.connector = join(*halves)
            self.connector.worker.register_kv_cache_layout(KvCacheLayout(spec, region, spare))
        self.pool = PagePool(pages, clock, num_spare=spare, spills=connector == "tiers")
        self.cache = CacheManager(spec, self.pool, self.settings.kv_cache_config, clock)
        self.scheduler = Scheduler(self.settings, world.traits, self.cache, self.connector, clock)
        super().__init__(Engine(self.scheduler, self.executor, self.connector))
        self.quarantined = Counter()
        self.trims = 0

    def pool_halves(self, kind="pool", config=None, in_place=False):
        world = self.world
        mover = FakeMover(self.executor, world.memory, world.expected_by_seed)
        device = Device(lambda layout: mover, pin, 64 * world.spec.page_stride_bytes)
        config = PoolConfig(**(config or {}))
        worker = PoolWorker(world.context, config, world.store, device, world.background, in_place=in_place)
        scheduler = PoolScheduler(world.context, worker)
        if kind == "tiers":
            scheduler.save_when = "evicted"
        return scheduler, worker

    def submit(self, prompt, **options):
        request = self.world.make_request(prompt, **options)
        self.answers[request.id] = Answer(request.id)
        self.engine.submit(request)
        return self.answers[request.id]

    def rest(self):
        """The world's clock moves in `tick`."""

    def tick(self, seconds=0.001):
        self.step()
        self.check()
        self.trims += any(load.was_trimmed for load in self.scheduler.loads._open.values())
        self.world.loop.sleep(seconds)

    def run_until(self, condition, seconds=600):
        deadline, pause = self.world.loop.time() + seconds, 0.001
        while not condition():
            assert self.world.loop.time() < deadline, "it never finishes"
            before = len(self.executor.plans)
            self.tick(pause)
            pause = 0.001 if len(self.executor.plans) > before else min(1.0, 1.2 * pause)

    def is_right(self, answer):
        return answer.tokens == self.world.truths[answer.id].reply

    def check(self):
        assert not self.world.background.errors, self.world.background.errors
        self._check_conservation()
        for key, page in self.pool._index.items():
            slots = self.executor.page(page)[:-1]
            assert slots == self.world.expected.get(key, slots), f"page {page} is published with wrong content"

    def _check_conservation(self):
        """Each page's count equals the holders that can be found, and the rest are free."""
        scheduler, holders = self.scheduler, self.quarantined.copy()
        for seq in scheduler._running.values():
            holders.update(seq.table.tails_first())
        for batch in scheduler._in_flight:
            holders.update(batch.held)
        holders.update(ref.page for load in scheduler.loads._open.values() for ref in load.pages)
        holders.update(hold.ref.page for hold in scheduler.saves._holds.values())
        assert holders == {page: held for page, held in enumerate(self.pool._holders) if held}, "holds are miscounted"
        assert len(holders) - len(self.quarantined) == self.pool.num_held, "pages are lost"
