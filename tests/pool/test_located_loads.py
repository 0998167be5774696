"""Loads whose pages the lookup has found on this host."""

from kvrelay.core.request import CachedTokens
from tests.support.engines import BLOCK
from tests.support.mapped import overwrite, store_in_place
from tests.support.models import random_prompt, reference_tokens

PROMPT = random_prompt(10 * BLOCK + 3)


def test_a_load_behind_a_local_hit_asks_the_store_nothing(gemma, llama, start_engine, mapped_pool):
    for model in (llama, gemma):
        engine = start_engine(model, **mapped_pool(transfer_batch_size=2))
        store_in_place(engine, PROMPT)
        engine.generate(PROMPT[: 2 * BLOCK + 1], max_tokens=1)
        engine.worker._connection.store.locate = None
        longer = PROMPT + random_prompt(2 * BLOCK, seed=1)

        answer = engine.generate(longer)

        assert answer.tokens == reference_tokens(model, longer)
        assert answer.cached == CachedTokens(device=2 * BLOCK, pool=8 * BLOCK)
        assert engine.metric("pool_pages_read_directly_total") == engine.metric("pool_pages_loaded_total")


def test_a_slot_that_is_reused_after_the_lookup_is_computed_and_stored_again(llama, start_engine, mapped_pool):
    engine = start_engine(llama, **mapped_pool(transfer_batch_size=2))
    addresses, worker = store_in_place(engine, PROMPT), engine.worker
    start = worker.start_load_kv

    def overwrite_and_start(orders):
        if orders.prefix_loads:
            del worker.start_load_kv
            overwrite(addresses[6], 64)
        start(orders)

    worker.start_load_kv = overwrite_and_start
    for blocks in (6, 10):
        answer = engine.generate(PROMPT)
        assert (answer.tokens, answer.cached) == (reference_tokens(llama, PROMPT), CachedTokens(pool=blocks * BLOCK))
        engine.engine.reset_cache()
    assert engine.metric("pool_pages_rejected_total") == 1
