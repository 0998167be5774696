"""Servers made of the real scheduler, cache and pool connector, on fakes that share one clock and one store."""

import random
from collections import Counter
from dataclasses import replace
from itertools import compress, count, product
from operator import ne

from kvrelay.config.settings import Settings
from kvrelay.connector import CacheSpec, ConnectorContext, KvCacheLayout, LayerGroup, Region
from kvrelay.core.request import Request
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import NO_PAGE
from kvrelay.core.tickets import TicketIssuer
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.pages import PageAllocator
from kvrelay.engine.cache.table import Content
from kvrelay.engine.engine import Engine
from kvrelay.engine.handoff.worker import HandoffWorker
from kvrelay.engine.parallel.tensor_parallel import EncoderOnAllRanks, ExecutorOnAllRanks, Follower, Followers
from kvrelay.engine.scheduler.connector import join
from kvrelay.engine.scheduler.scheduler import Scheduler
from kvrelay.pool.config import PoolConfig
from kvrelay.pool.connection import Connection
from kvrelay.pool.keys import KeySpace, checksum_seed
from kvrelay.pool.layerwise import plan_stages
from kvrelay.pool.memory import Device, no_pinning
from kvrelay.pool.scheduler import PoolScheduler
from kvrelay.pool.shards import seed_from
from kvrelay.pool.steering import PoolSteering
from kvrelay.pool.worker import PoolWorker
from tests.sim.clock import VirtualBackground, VirtualLoop
from tests.sim.fakes import IMAGE_TOKEN, VOCAB, FakePieceMover, FakeStore, Memory, Truth
from tests.sim.links import FakeLink, FakeTransport, StandIn, fake_signer
from tests.sim.model import FakeExecutor
from tests.support.engines import Answer, Driver


def make_spec(block=4, groups=((None, 0),), layers=1):
    """`groups` are (window, sink tokens). Each has `layers`, and they take turns."""
    numbers = [tuple(range(index, layers * len(groups), len(groups))) for index in range(len(groups))]
    return CacheSpec(
        tuple(LayerGroup(own, *group) for own, group in zip(numbers, groups, strict=True)), block, 1, 2, "float32"
    )


class World:
    def __init__(self, spec, seed=0, store_pages=10**6, ranks=1, max_drafts=0, context=1 << 20, is_mapped=False):
        self.is_mapped = is_mapped
        self.spec, self.rng, self.loop = spec, random.Random(seed), VirtualLoop()
        self.contexts = [ConnectorContext(spec, "simulated", {}, rank, ranks) for rank in range(ranks)]
        self.context = self.contexts[0]
        self.memory = Memory(spec.tokens_per_block)
        self.store = FakeStore(self.rng, self.loop, self.memory, spec.page_bytes, store_pages)
        self.background = VirtualBackground(self.loop, self.store.delay, lambda: self.rng.choice((0.0001, 0.002)))
        self.keys_by_rank = [KeySpace(context, None, None) for context in self.contexts]
        self.keys = self.keys_by_rank[0]
        self.traits = ModelTraits(VOCAB, context, image_token=IMAGE_TOKEN, max_drafts=max_drafts)
        self.transport = FakeTransport(self)
        self.servers = []
        self.truths = {}
        self.expected = [{} for _ in range(ranks)]
        """The slots of each whole page that any request could make, by rank and (group, block hash)."""
        self.expected_by_seed = {}
        self.pool_seeds = {}
        """By the seed that a hand-off ties the same page to. A fake seal cannot be tied anew."""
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
        truth = self.truths[request.id] = Truth(request, self.traits.max_drafts > 0, self.traits.max_seq_len)
        size = self.spec.tokens_per_block
        whole = Content(Request(0, truth.tokens, params, request.cache_salt, images=request.images), size, self.traits)
        for group, (rank, keys) in product(range(len(self.spec.groups)), enumerate(self.keys_by_rank)):
            expected, is_state = self.expected[rank], group in self.spec.state_groups
            for block, block_hash in enumerate(whole.hashes.whole):
                end = (block + 1) * size
                slots = truth.state(end, group, rank, size) if is_state else truth.slots(end - size, end, group, rank)
                if expected.get((group, block_hash)) != slots:
                    seed = checksum_seed(keys.key(group, block_hash))
                    expected[group, block_hash] = self.expected_by_seed[seed] = slots
                    self.pool_seeds[seed_from(keys.whole(group, block_hash), rank)] = seed
                    for server in self.servers:
                        server.published[rank].forget((group, block_hash))
        return request

    def prompt(self, length):
        return self.rng.choices(range(VOCAB), k=length)


class SimServer(Driver):
    """`connector` is None, "pool", "tiers", or a function from the server to a pair of halves."""

    def __init__(self, world, pages, connector=None, pool=None, cache=None, spare=0, overlap=0.0, **settings):
        self.world, spec, clock, size = world, world.spec, world.loop.time, len(world.contexts)
        cache = {"enable_partial_reuse": connector in (None, "tiers") and not world.traits.max_drafts, **(cache or {})}
        self.settings = Settings(model="simulated", kv_cache_config=cache, tensor_parallel_size=size, **settings)
        # Far above any real address, since staging's cells have real ones.
        addresses = [(len(world.servers) + 1 << 60) + (rank << 56) for rank in range(size)]
        self._layouts = [
            KvCacheLayout(spec, Region(at, spec.page_stride_bytes, pages + spare, None), spare) for at in addresses
        ]
        self.executor = FakeExecutor(world, addresses, lambda: world.rng.random() >= overlap)
        self.connectors = [self._connect(connector, pool, rank) for rank in range(size)] if connector else []
        handoff_workers = (
            [self._handoff_worker(rank) for rank in range(size)] if self.settings.cache_transceiver_config else []
        )
        tickets = (
            TicketIssuer(fake_signer(), [each.endpoint for each in handoff_workers], 60) if handoff_workers else None
        )
        self.connector, handoff_worker = next(iter(self.connectors), None), next(iter(handoff_workers), None)
        if world.is_mapped and connector == "pool" and size == 1 and (stages := plan_stages(spec)):
            self.executor.loads = self.connector.worker.load_by_layer(self._layouts[0], stages)
        self.followers, executor, encoder = [], self.executor, self.executor.encoders[0]
        if size > 1:
            executor, encoder, self.connector, handoff_worker = self._add_followers(handoff_workers)
        self.pool = PageAllocator(pages, clock, num_spare=spare, spills=connector == "tiers")
        self.cache = CacheManager(spec, self.pool, self.settings.kv_cache_config, clock)
        self.scheduler = Scheduler(
            self.settings, world.traits, self.cache, self.connector, clock, tickets, image_encoder=encoder
        )
        super().__init__(Engine(self.scheduler, executor, self.connector, handoff_worker=handoff_worker))
        self.quarantined = Counter()
        self.trims = 0
        self._balanced = None
        self.published = list(map(_Published, self.executor.pages, world.expected))

    def pool_halves(self, kind="pool", config=None, in_place=False, rank=0):
        world, context = self.world, self.world.contexts[rank]
        config = PoolConfig(layerwise_load=True, **(config or {}))
        connection = Connection(context, config, world.store, world.background, in_place=in_place)
        connection.find_mapped = world.store.find_mapped if world.is_mapped and kind == "pool" else None
        scheduler, worker = PoolScheduler(connection, locates=True), PoolWorker(connection, self._device(rank))
        if kind == "tiers":
            scheduler.save_when = "evicted"
        return scheduler, worker

    def _connect(self, kind, config, rank):
        layout = self._layouts[rank]
        joined = join(
            *(kind(self) if callable(kind) else self.pool_halves(kind, config, layout.num_spare_pages > 0, rank))
        )
        joined.worker.register_kv_cache_layout(layout)
        return joined if callable(kind) else replace(joined, steering=PoolSteering(joined.worker._connection))

    def _handoff_worker(self, rank):
        world, timeout = self.world, self.settings.cache_transceiver_config.kv_transfer_timeout_ms / 1000
        handoff_worker = HandoffWorker(
            world.contexts[rank], timeout, fake_signer(), world.transport, self._device(rank), world.background, None
        )
        handoff_worker.register_kv_cache_layout(self._layouts[rank])
        return handoff_worker

    def _device(self, rank):
        world = self.world
        mover = FakePieceMover(
            world,
            self._layouts[rank].region.address,
            self.executor.pages[rank].__getitem__,
            world.memory,
            world.expected_by_seed,
            world.pool_seeds,
            self._taken_over,
        )
        return Device(lambda layout: mover, no_pinning, 64 * world.spec.page_stride_bytes)

    def _taken_over(self):
        loads = self.scheduler.loads._open.values()
        return {ref.page for load in loads if load.was_trimmed for ref in set(load.pages) - set(load.owed())}

    def _add_followers(self, handoff_workers):
        links = [FakeLink.pair(self.world.rng) for _ in self.world.contexts[1:]]
        for rank, (_, theirs) in enumerate(links, 1):
            workers = [each.worker for each in self.connectors[rank : rank + 1]] + handoff_workers[rank : rank + 1]
            self.followers.append(Follower(StandIn(self.executor, rank), self.executor.encoders[rank], workers, theirs))
        self.executor.before_step = lambda: [follower.step(wait=1) for follower in self.followers]
        followers = Followers([ours for ours, _ in links])
        connector = self.connector and followers.spread(self.connector)
        handoff_worker = followers.beside(handoff_workers[0]) if handoff_workers else None
        encoder = EncoderOnAllRanks(self.executor.encoders[0], followers)
        return ExecutorOnAllRanks(self.executor, followers), encoder, connector, handoff_worker

    def submit(self, prompt, **options):
        request = self.world.make_request(prompt, **options)
        self.answers[request.id] = Answer(request.id)
        self.engine.submit(request)
        return self.answers[request.id]

    def rest(self):
        """The world's clock moves in `tick`."""

    def tick(self, seconds=0.001):
        self.step()
        for follower in self.followers:
            follower.step(wait=0)
        self.check()
        if self.scheduler.loads._open:
            self.trims += any(load.was_trimmed for load in self.scheduler.loads._open.values())
        self.world.loop.sleep(seconds)

    def run_until(self, condition, seconds=3600):
        """In a small cache, hand-offs that nobody collects expire one after another, and each takes a minute."""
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
        for published in self.published:
            published.check(self.pool._index)

    def _check_conservation(self):
        """Each page's count equals the holders that can be found, and the rest are free."""
        scheduler = self.scheduler
        quarantined = self.quarantined
        if quarantined:
            reports = scheduler.resumption._held_back.values()
            quarantined = quarantined - Counter(page for report in reports for page in report.unsafe_pages)
        held = []
        for seq in scheduler._running.values():
            for pages in (*seq.table.pages, *seq.table.states.values()):
                held += pages
        if NO_PAGE in held:
            held = [page for page in held if page != NO_PAGE]
        held += [page for batch in scheduler._in_flight for page in batch.held]
        held += [ref.page for load in scheduler.loads._open.values() for ref in load.pages]
        held += [hold.ref.page for hold in scheduler.saves._holds.values()]
        held += [ref.page for hold in scheduler.handoffs.holds.values() for ref in hold.pages]
        if quarantined:
            held += quarantined.elements()
        books = held, self.pool._holders, len(quarantined), self.pool.num_held
        if books == self._balanced:
            return
        holders = [0] * len(self.pool._holders)
        for page in held:
            assert page >= 0, "a hold names no page"
            holders[page] += 1
        assert holders == self.pool._holders, "holds are miscounted"
        assert len(set(held)) - len(quarantined) == self.pool.num_held, "pages are lost"
        self._balanced = held, holders, *books[2:]


class _Published:
    """Checks one rank's published pages, but for those that equal a copy that has passed under the same key."""

    def __init__(self, pages, expected):
        self._pages, self._expected = pages, expected
        self._passed = {}
        self._index, self._live, self._copies = {}, [], []

    def forget(self, key):
        """What is expected under it has changed."""
        if self._passed.pop(key, None):
            self._index = None

    def check(self, index):
        if self._live == self._copies and index == self._index:
            return
        self._index, self._live = index.copy(), list(map(self._pages.__getitem__, index.values()))
        self._copies = list(map(self._passed.get, index))
        for at, key in compress(enumerate(index), map(ne, self._live, self._copies)):
            slots = self._live[at][:-1]
            assert slots == self._expected.get(key, slots), f"page {index[key]} is published with wrong content"
            self._copies[at] = self._passed[key] = self._live[at][:]
