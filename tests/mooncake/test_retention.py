"""What a full pool keeps."""

import time
from itertools import pairwise

import pytest

from kvrelay.config.sizes import MIB
from kvrelay.pool.mooncake.master import LEASE_MS
from tests.mooncake.helpers import BLOCKS, Prompt, SharedPool, joining, store_of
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


def test_ten_times_the_capacity_passes_through(shared, start_engine, llama):
    engine, prompts = start_engine(llama, **joining(shared.master.pool, MIB)), []

    def pass_one():
        prompts.append(Prompt(llama, blocks=16))
        assert prompts[-1].from_pool(engine) == 0
        assert prompts[-1].from_pool(engine) == prompts[-1].whole

    def some_prompt_has_lost_only_its_tail():
        survivors = [prompt.stored(engine) for prompt in prompts[-12:]]
        # Heads are renewed in eight slices, and there is no order within one.
        for stored in survivors:
            slices = [stored[start : start + 2] for start in range(0, len(stored), 2)]
            assert all(all(head) or not any(tail) for head, tail in pairwise(slices)), stored
        return any(any(stored) and not all(stored) for stored in survivors)

    def pass_a_poolful():
        for _ in range(prompts_to_fill(engine, 1, blocks=16)):
            pass_one()

    for _ in range(10):
        pass_a_poolful()
    # Looking renews pages in our order, so between looks the whole pool is replaced.
    eventually(some_prompt_has_lost_only_its_tail, between=pass_a_poolful)
    assert engine.metric("pool_save_failures_total") == 0
    assert shared.master.metric("master_evicted_size_bytes") > 9 * MIB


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
    eventually(lambda: sum(shared.master.used_bytes().values()) < 0.9 * MIB)  # eviction is over

    blocks = [keys for prompt in prompts for keys in zip(*(prompt.keys(engine, g) for g in GROUPS), strict=True)]
    assert {sum(store_of(engine).contains(keys)) for keys in blocks} == {0, len(GROUPS)}
    assert pinned.from_pool(engine) == pinned.whole
    assert prompts[-1].from_pool(engine) == prompts[-1].whole
