"""Mooncake records nothing of a page but its key, so a salted page's key names its tenant."""

import pytest

from kvrelay.core.request import CachedTokens
from tests.pool.mooncake.helpers import joining
from tests.support.engines import BLOCK
from tests.support.models import reference_tokens
from tests.support.pages import stored_pages
from tests.support.small_pools import keeping, pass_traffic, prompt_of

pytestmark = pytest.mark.mooncake
A, B = prompt_of(8, 0), prompt_of(8, 1)
IN_POOL, NOTHING = CachedTokens(pool=8 * BLOCK), CachedTokens()


def hit(engine, model, prompt=A):
    engine.engine.reset_cache()
    answer = engine.generate(prompt, max_tokens=2, cache_salt="t1")
    assert answer.tokens == reference_tokens(model, prompt, 2)
    return answer.cached


def keys_in(master):
    return sorted(key for key in master._get("get_all_keys").text.split() if key.startswith("kv1-"))


@pytest.mark.parametrize("direct_reads", [True, False])
def test_pages_under_the_keys_of_version_0_1_are_still_hit(direct_reads, start_master, start_engine, llama):
    settings = joining((master := start_master()).pool, direct_reads=direct_reads)
    old, new = start_engine(llama, **settings), start_engine(llama, **settings)
    old.worker.keys._names_tenants = False
    assert hit(old, llama) == NOTHING
    plain = keys_in(master)
    assert hit(new, llama) == IN_POOL
    assert "version 0.1" in new.steer("delete", cache_salt="t1").notes[-1]
    assert new.steer("delete", A, cache_salt="t1").count == 8
    assert hit(new, llama) == NOTHING
    assert keys_in(master) == [f"{key}@d1126a4eea0c0a90edc2f80eaf2ecb90" for key in plain]


def test_a_put_that_lands_after_a_deletion_is_taken_back(start_master, start_engine, llama, monkeypatch):
    engine = start_engine(llama, **joining((master := start_master()).pool))
    store = engine.worker._connection.levels[0]
    put, deletions = store._put, []

    def delete_and_put(pages, size):
        deletions.extend(store.delete_tenant(page.tenant) for page in pages[:1])
        return put(pages, size)

    monkeypatch.setattr(store, "_put", delete_and_put)
    assert hit(engine, llama) == NOTHING
    assert (len(deletions), keys_in(master), engine.metric("pool_pages_shed_total")) == (1, [], 8)


@pytest.mark.parametrize("small_pool", ["mooncake"], indirect=True)
def test_a_full_pool_keeps_a_salts_pages_as_asked_and_deletes_them_from_its_disk_too(
    small_pool, start_engine, llama, tmp_path
):
    engine = start_engine(llama, **small_pool(disk_path=tmp_path / "disk"))
    engine.generate(A, max_tokens=1, cache_salt="t1", **keeping())
    engine.generate(B, max_tokens=1, cache_salt="t1")
    assert not any("@" in key for key in stored_pages(tmp_path / "disk"))
    pass_traffic(engine)
    assert [hit(engine, llama, each) for each in (A, B)] == [IN_POOL, CachedTokens(disk=8 * BLOCK)]
    assert engine.steer("delete", cache_salt="t1").refusal is None
    assert [hit(engine, llama, each) for each in (A, B)] == [NOTHING] * 2


def test_a_salts_pages_are_hit_and_deleted_at_another_tensor_parallel_size(start_master, start_engine, llama):
    settings = joining((master := start_master()).pool)
    two, one = start_engine(llama, tensor_parallel_size=2, **settings), start_engine(llama, **settings)
    assert [hit(two, llama), hit(two, llama), hit(one, llama)] == [NOTHING, IN_POOL, IN_POOL]
    assert (one.steer("delete", cache_salt="t1").refusal, keys_in(master)) == (None, [])
