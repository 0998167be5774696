"""A key that a writer has begun and not ended. Mooncake calls another put of it a success."""

import pytest

from tests.pool.mooncake.helpers import BLOCKS, Prompt, joining, member_of

pytestmark = pytest.mark.mooncake


def test_it_counts_as_failed_and_is_saved_once_it_is_free(start_master, start_engine, llama, monkeypatch):
    monkeypatch.setattr("kvrelay.pool.saver._ROOM_SECONDS", 0.2)
    engine, prompt = start_engine(llama, **joining(start_master().pool, transfer_batch_size=1)), Prompt(llama)
    store, key = member_of(engine).store, prompt.keys(engine)[2]
    assert store.batch_put_session_start([key], [engine.worker.context.spec.page_bytes]) == [0]

    assert prompt.from_pool(engine) == 0
    assert prompt.stored(engine) == [block != 2 for block in range(BLOCKS)]
    assert (engine.metric("pool_pages_saved_total"), engine.metric("pool_save_failures_total")) == (BLOCKS - 1, 1)

    assert store.batch_put_session_revoke([key]) == [0]  # as the master does after 30 s
    engine.generate(prompt.tokens, max_tokens=1)
    assert prompt.from_pool(engine) == prompt.whole
