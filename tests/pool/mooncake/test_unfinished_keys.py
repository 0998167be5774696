"""A key that a writer has begun and not ended. Mooncake calls another put of it a success."""

import pytest

from tests.pool.mooncake.helpers import BLOCKS, Prompt, joining, member_of

pytestmark = pytest.mark.mooncake


def test_it_counts_as_failed_and_is_saved_once_it_is_free(start_master, start_engine, llama):
    # A save is tried again for as long as the timeout, which must end before the master frees the key.
    settings = joining(start_master().pool, transfer_batch_size=1, load_timeout_ms=5000)
    engine, prompt = start_engine(llama, **settings), Prompt(llama)
    store, key = member_of(engine).store, prompt.keys(engine)[2]
    assert store.batch_put_session_start([key], [engine.worker.context.spec.page_bytes]) == [0]

    assert prompt.from_pool(engine) == 0
    assert prompt.stored(engine) == [block != 2 for block in range(BLOCKS)]
    assert (engine.metric("pool_pages_saved_total"), engine.metric("pool_save_failures_total")) == (BLOCKS - 1, 1)

    assert store.batch_put_session_revoke([key]) == [0]  # as the master does after 30 s
    engine.generate(prompt.tokens, max_tokens=1)
    assert prompt.from_pool(engine) == prompt.whole
