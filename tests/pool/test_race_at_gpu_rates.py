"""The race at the rates of an 8B model on an H100, on the simulator's clock."""

import asyncio
import math
from itertools import count, product

import pytest

from kvrelay.connector import CacheSpec, LayerGroup
from kvrelay.core.request import CachedTokens
from kvrelay.pool.stores.base import Location
from tests.sim.world import World, make_spec

SPEC = CacheSpec((LayerGroup(tuple(range(36))),), 32, num_kv_heads=8, head_dim=128, dtype="bfloat16")
TOKENS_PER_SECOND = 24_000
STEP_TOKENS = 8192
GB = 1e9


def step_seconds(num_tokens):
    """No step is shorter than reading the weights, and the host takes its time between two."""
    return 0.002 + max(0.007, num_tokens / TOKENS_PER_SECOND)


class Rig:
    """A server that has timed a prefill, and reads a stored prompt over one link that its lanes share."""

    def __init__(self, world, length, bytes_per_second, spare=0):
        self._world, self._loop, self._prompt = world, world.loop, world.prompt(length)
        self._page_seconds = world.spec.page_bytes / bytes_per_second
        self._link, self._pages_read = asyncio.Lock(), 0
        self.stall = (0, 0)
        """(after so many pages, for so many seconds)"""
        options = {"pages": length // 32 + 8, "connector": "pool", "max_num_tokens": STEP_TOKENS}
        self._run(world.add_server(**options), until_idle=True)
        self.reader = world.add_server(**options, spare=spare, pool={"role": "consumer"})
        self.reader.scheduler.estimator.record([range(STEP_TOKENS)], -step_seconds(STEP_TOKENS), 0)
        self.cold = math.ceil(length / STEP_TOKENS) * step_seconds(min(length, STEP_TOKENS))
        client = self.reader.connector.worker.client
        self._read, client.read = client.read, self._read_slowly
        self._launch, self.reader.executor.launch = self.reader.executor.launch, self._launch_slowly

    def hit(self):
        """(cached tokens, seconds)"""
        self.reader.engine.reset_cache()
        began, answer = self._loop.time(), self._run(self.reader)
        seconds = self._loop.time() - began
        assert self.reader.is_right(answer)
        self._loop.sleep(30)  # for reads that were overtaken to return, and be timed
        self.reader.tick()
        assert self.reader.metric("pages_in_use") == 0
        return answer.cached, seconds

    def delay_the_read_of(self, block):
        """The link carries other reads meanwhile."""
        client, key = self.reader.connector.worker.client, list(self._world.store.objects)[block]

        async def read_late(peer, keys, *rest):
            await asyncio.sleep(1.9 if key in keys else 0)
            return await self._read_slowly(peer, keys, *rest)

        client.read = read_late

    def _run(self, server, until_idle=False):
        answer = server.submit(self._prompt, max_tokens=1)
        server.step()
        while not answer.is_done or (until_idle and not server.engine.is_idle):
            self._loop.sleep(0.001)
            server.step()
        return answer

    def _launch_slowly(self, plan):
        self._loop.sleep(step_seconds(sum(len(chunk.tokens) for chunk in plan.chunks)))
        return self._launch(plan)

    async def _read_slowly(self, peer, keys, *rest):
        async with self._link:
            stalls = self._pages_read <= self.stall[0] < self._pages_read + len(keys)
            self._pages_read += len(keys)
            await asyncio.sleep(len(keys) * self._page_seconds + stalls * self.stall[1])
        return await self._read(peer, keys, *rest)


@pytest.mark.parametrize(
    ("length", "gb_per_second"),
    [*product((2048, 8192), (50, 10, 3.4, 1, 0.3, 0.1, 0.01, 0.001)), (32768, 3.4), (32768, 0.01)],
)
def test_no_link_makes_a_first_or_a_later_hit_much_slower_than_computing(length, gb_per_second):
    with World(SPEC) as world:
        rig = Rig(world, length, gb_per_second * GB)
        link_seconds = length // 32 * SPEC.page_bytes / (gb_per_second * GB)
        side_by_side = 1 / (1 / link_seconds + 1 / rig.cold)
        for _ in range(2):
            before = rig.reader.metric("prompt_tokens_computed_total")
            cached, seconds = rig.hit()
            assert seconds <= rig.cold + max(0.02, 0.04 * rig.cold)
            assert seconds <= 1.05 * side_by_side + 0.035, "both must do their share"
            assert cached == CachedTokens(pool=length - (rig.reader.metric("prompt_tokens_computed_total") - before))


def test_a_fast_link_brings_every_page():
    with World(SPEC) as world:
        rig = Rig(world, 8192, 50 * GB)
        assert [rig.hit()[0] for _ in range(2)] == [CachedTokens(pool=8192 - 32)] * 2


def test_a_hiccup_of_a_fast_link_does_not_start_a_long_prefill():
    with World(SPEC) as world:
        rig = Rig(world, 8192, 50 * GB)
        rig.stall = (0, 0.03)
        assert rig.hit()[1] < 0.35 * rig.cold


@pytest.mark.parametrize("pages_read", [128, 254])
def test_a_fast_link_that_stalls_on_the_way_is_overtaken(pages_read):
    with World(SPEC) as world:
        rig = Rig(world, 8192, 50 * GB)
        rig.stall = (pages_read, 1.9)
        cached, seconds = rig.hit()
        assert seconds < 0.8 * rig.cold
        assert pages_read - 8 <= cached.pool // 32 <= pages_read


@pytest.mark.parametrize(("late_call", "gb_per_second"), [(0, 0.1), (2, 0.75)])
def test_a_batch_that_is_located_after_the_next_one_is_still_overtaken(late_call, gb_per_second):
    with World(SPEC) as world:
        rig, calls = Rig(world, 32768, gb_per_second * GB), count()
        client = rig.reader.connector.worker.client
        locate = client.locate

        async def locate_out_of_order(*arguments):
            await asyncio.sleep(0.2 if next(calls) == late_call else 0)
            return await locate(*arguments)

        client.locate = locate_out_of_order
        assert rig.hit()[1] <= 1.05 / (gb_per_second * GB / (1024 * SPEC.page_bytes) + 1 / rig.cold) + 0.035


@pytest.mark.parametrize(("block", "share_of_cold"), [(5, 0.3), (64, 0.6), (153, 1.05), (204, 0.8), (252, 0.25)])
def test_one_late_page_costs_the_shorter_side_of_the_prompt(block, share_of_cold):
    with World(SPEC) as world:
        rig = Rig(world, 8192, 50 * GB)
        rig.delay_the_read_of(block)
        cached, seconds = rig.hit()
        assert seconds < share_of_cold * rig.cold
        assert cached == CachedTokens(pool=8192 - rig.reader.metric("prompt_tokens_computed_total"))
        assert rig.reader.metric("pool_load_failures_total") == 0


def test_a_page_that_is_gone_when_it_is_read_in_place_does_not_keep_the_load_open():
    with World(SPEC) as world:
        rig, read, gone = Rig(world, 8192, 50 * GB, spare=1), world.store.read, list(world.store.objects)[200]
        rig.delay_the_read_of(253)  # through staging, since the one spare is taken
        world.store.read = lambda keys, *rest: read(["gone" if key == gone else key for key in keys], *rest)
        cached, seconds = rig.hit()
        assert 0 < cached.pool <= 200 * 32
        assert seconds < rig.cold


def test_a_slow_tail_is_overtaken_though_the_pages_before_it_were_read_in_place():
    with World(SPEC) as world:
        rig = Rig(world, 8192, 0.01 * GB)
        put_on_this_host(world, list(world.store.objects)[:-20])
        assert rig.hit()[1] <= rig.cold + 0.03


def test_a_missing_last_page_does_not_make_the_model_repeat_the_load():
    with World(SPEC) as world:
        rig = Rig(world, 8192, 3.4 * GB)
        whole, _ = rig.hit()
        lose_after_the_lookup(world, 254)
        assert rig.hit()[0].pool >= 0.9 * whole.pool > 3000


@pytest.mark.parametrize("block", [0, 100, 200, 240, 254])
@pytest.mark.parametrize(("gb_per_second", "stall"), [(50, 1.9), (0.01, 0), (0.001, 0)])
def test_reads_behind_a_missing_page_are_not_waited_for(block, gb_per_second, stall):
    with World(SPEC) as world:
        rig = Rig(world, 8192, gb_per_second * GB)
        rig.stall = (0, stall)
        lose_after_the_lookup(world, block)
        assert rig.hit()[1] <= rig.cold + 0.025


def test_a_bad_page_is_removed_though_the_model_overtakes_it():
    with World(SPEC) as world:
        rig, keys = Rig(world, 8192, 0.05 * GB), list(world.store.objects)
        world.store.objects[keys[254]] = world.store.objects[keys[0]]
        rig.hit()
        assert rig.reader.metric("pool_pages_rejected_total") == 1
        assert keys[254] not in world.store.objects


def test_a_link_that_would_save_less_than_a_step_is_left_out():
    with World(SPEC) as world:
        rig = Rig(world, 8192, 0.05 * GB)
        rig.hit()
        cached, seconds = rig.hit()
        assert cached == CachedTokens()
        assert seconds <= rig.cold + 0.005


def lose_after_the_lookup(world, block):
    locate, lost = world.store.locate, list(world.store.objects)[block]
    world.store.locate = lambda keys: [None if key == lost else locate([key])[0] for key in keys]


def put_on_this_host(world, keys):
    addresses = {key: -n for n, key in enumerate(keys, 1)}
    world.memory.update({address: list(world.store.objects[key]) for key, address in addresses.items()})
    world.store.locate = lambda keys: [Location(SPEC.page_bytes, address=addresses.get(key)) for key in keys]


def test_pages_that_are_read_in_place_are_waited_for():
    with World(SPEC) as world:
        rig = Rig(world, 8192, 50 * GB)
        put_on_this_host(world, world.store.objects)
        world.store.latency = 0.05
        assert rig.hit()[0] == CachedTokens(pool=8192 - 32)


@pytest.mark.parametrize("pages_read", [0, 100])
def test_a_small_load_stays_whole_through_a_hiccup_at_the_same_rates(pages_read):
    with World(make_spec(block=32)) as world:
        rig = Rig(world, 8192, GB)
        rig.stall = (pages_read, 0.2)
        assert rig.hit()[0] == CachedTokens(pool=8192 - 32)
