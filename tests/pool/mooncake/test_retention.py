"""What a full pool keeps."""

import time
from itertools import pairwise

import pytest

from kvrelay.pool.stores.mooncake.master import LEASE_MS
from kvrelay.system.sizes import MIB
from tests.pool.mooncake.helpers import BLOCKS, Prompt, SharedPool, joining, store_of
from tests.support.engines import BLOCK
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake

GROUPS = range(3)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with SharedPool(tmp_path_factory.mktemp("pool")) as shared:
        yield shared


def prompts_to_fill(engine, times, blocks):
    spec = engine.worker.context.spec
    return times * MIB // (blocks * len(spec.groups) * spec.page_bytes) + 1


def wait_until_eviction_is_over(shared):
    eventually(lambda: sum(shared.master.used_bytes().values()) < 0.9 * MIB)


def test_ten_times_the_capacity_passes_through(shared, start_engine, llama):
    engine = start_engine(llama, **joining(shared.master.pool, MIB))
    for _ in range(10 * prompts_to_fill(engine, 1, blocks=16)):
        prompt = Prompt(llama, blocks=16)
        assert prompt.from_pool(engine) == 0
        assert prompt.from_pool(engine) == prompt.whole
    assert engine.metric("pool_save_failures_total") == 0
    assert shared.master.metric("master_evicted_size_bytes") > 9 * MIB


def test_a_prompt_loses_its_tail_before_its_head(shared, start_engine, llama):
    engine = start_engine(llama, **joining(shared.master.pool, MIB))
    evicted = shared.master.metric("master_evicted_size_bytes")
    oldest = Prompt(llama, blocks=64)  # half the pool, and so more than one eviction takes
    assert oldest.from_pool(engine) == 0
    assert oldest.from_pool(engine) == oldest.whole
    time.sleep(LEASE_MS / 1000)  # or the moment at which leases lapse would decide what goes, and not their order

    def pass_a_short_one():
        assert Prompt(llama, blocks=4).from_pool(engine) == 0

    eventually(lambda: shared.master.metric("master_evicted_size_bytes") > evicted, between=pass_a_short_one)
    wait_until_eviction_is_over(shared)

    stored = oldest.stored(engine)
    # Heads are renewed in eight slices, and there is no order within one.
    slices = [stored[start : start + 8] for start in range(0, len(stored), 8)]
    assert all(slices[0]) and not all(slices[-1]), stored
    assert all(all(head) or not any(tail) for head, tail in pairwise(slices)), stored
    assert oldest.from_pool(engine) == stored.index(False) * BLOCK


def test_a_blocks_layer_groups_go_together_and_soft_pins_go_last(shared, start_engine, gemma):
    engine = start_engine(gemma, **joining(shared.master.pool, MIB))
    pinner = start_engine(gemma, **joining(shared.master.pool, 0, soft_pin_ttl_ms=600_000))
    pinned, prompts = Prompt(gemma), [Prompt(gemma) for _ in range(prompts_to_fill(engine, 1, blocks=BLOCKS))]
    older, newer = prompts[: 2 * len(prompts) // 3], prompts[2 * len(prompts) // 3 :]
    assert pinned.from_pool(pinner) == 0
    assert shared.master.metric("master_soft_pin_key_count") == BLOCKS * len(GROUPS)

    assert [prompt.from_pool(engine) for prompt in older] == [0] * len(older)
    # One layer group is made younger than the others, so that only its eviction group can keep a block whole.
    for prompt in older:
        assert all(prompt.stored(engine, group=0))
    time.sleep(LEASE_MS / 1000)  # a soft pin yields if everything else is leased
    assert [prompt.from_pool(engine) for prompt in newer] == [0] * len(newer)
    wait_until_eviction_is_over(shared)

    blocks = [keys for prompt in prompts for keys in zip(*(prompt.keys(engine, g) for g in GROUPS), strict=True)]
    assert {sum(store_of(engine).contains(keys)) for keys in blocks} == {0, len(GROUPS)}
    assert pinned.from_pool(engine) == pinned.whole
    assert prompts[-1].from_pool(engine) == prompts[-1].whole
