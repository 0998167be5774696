"""Looking up, pinning and deleting, in real engines on each store."""

import threading

import pytest

from kvrelay.core.request import CachedTokens
from tests.pool.test_tiers import tiers
from tests.support.engines import BLOCK
from tests.support.folders import check_accounts, query
from tests.support.models import reference_tokens
from tests.support.pages import stored_pages
from tests.support.small_pools import hit, keeping, pass_traffic, prompt_of

A, B, C = (prompt_of(8, seed) for seed in range(3))
IN_POOL, NOTHING = CachedTokens(pool=8 * BLOCK), CachedTokens()


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_lookup_foretells_the_hit_and_moves_nothing(model_type, pool, tiny_model, start_engine):
    engine = start_engine(tiny_model(model_type), cache={"enable_partial_reuse": False}, **pool)
    engine.generate(A, max_tokens=1)
    engine.engine.reset_cache()
    assert [engine.steer("lookup", A).cached for _ in range(2)] == [IN_POOL] * 2
    assert engine.steer("lookup", A, cache_salt="other").cached == NOTHING
    for prompt in (A[: 3 * BLOCK + 5], A + B, A, B):
        assert engine.steer("lookup", prompt).cached == engine.generate(prompt, max_tokens=1).cached


def test_a_pinned_prefix_survives_five_times_the_pool(small_pool, llama, start_engine):
    engine = start_engine(llama, **small_pool())
    released, expired, plain = B, C, prompt_of(8, 3)
    engine.generate_all([A, released, expired, plain], max_tokens=1)
    assert [engine.steer("pin", each).count for each in (A + C, released)] == [8 * BLOCK] * 2
    assert engine.steer("pin", expired, ttl_seconds=0.001).count == 8 * BLOCK
    assert [engine.steer("release", released).count for _ in range(2)] == [8, 0]
    pass_traffic(engine, times=5)
    assert [hit(engine, llama, each) for each in (A, released, expired, plain)] == [IN_POOL, *[NOTHING] * 3]


def test_pins_have_a_quota_in_which_a_shared_page_counts_once(small_pool, llama, start_engine):
    engine, first, second = start_engine(llama, **small_pool()), prompt_of(20, 1), prompt_of(20, 2)
    engine.generate_all([first, second], max_tokens=1)
    assert [engine.steer("pin", each).count for each in (first, first[: 19 * BLOCK + 1])] == [20 * BLOCK, 19 * BLOCK]
    assert engine.steer("pin", second).refusal.kind == "over_quota"
    engine.steer("release", first)
    assert engine.steer("pin", second).refusal.kind == "over_quota"
    engine.steer("release", first[: 19 * BLOCK + 1])
    assert engine.steer("pin", second).count == 20 * BLOCK


def test_a_prompt_can_be_pinned_as_soon_as_it_is_answered(pool, llama, start_engine):
    engine = start_engine(llama, **pool)
    assert engine.steer("pin", A).count == 0
    engine.finish(engine.submit(A, max_tokens=1))
    assert engine.steer("pin", A).count == 8 * BLOCK


@pytest.mark.parametrize("small_pool", ["folder"], indirect=True)
def test_released_pages_go_first_and_retention_makes_no_pin_longer(small_pool, llama, start_engine, tmp_path):
    engine = start_engine(llama, **small_pool())
    for prompt in (prompt_of(100, 9), A, B):
        engine.generate(prompt, max_tokens=1)
    engine.steer("release", B)
    engine.generate(prompt_of(20, 10), max_tokens=1)
    engine.engine.reset_cache()
    assert engine.steer("lookup", B).cached.total < engine.steer("lookup", A).cached.total == 8 * BLOCK

    engine.steer("pin", A, ttl_seconds=300)
    engine.generate(A, max_tokens=1, **keeping())
    [(pinned_until, kept_until)] = query(tmp_path / "pool", "SELECT min(until), max(kept_until) FROM pins, pages")
    assert pinned_until == kept_until


def test_a_deleted_prompt_leaves_the_device_and_the_pool_at_every_size(pool, llama, start_engine):
    engine, two = start_engine(llama, **pool), start_engine(llama, tensor_parallel_size=2, **pool)
    two.generate_all([A, B], max_tokens=1)
    assert engine.generate(A, max_tokens=1).cached == IN_POOL
    assert engine.steer("delete", A).count == 8 + 2 * 8
    assert engine.steer("lookup", A).cached == NOTHING
    assert [hit(two, llama, each) for each in (A, B)] == [NOTHING, IN_POOL]


def test_a_deleted_salt_leaves_no_byte_in_either_folder(llama, start_engine, tmp_path):
    folders = tmp_path / "memory", tmp_path / "disk"
    store = {"folder_store": dict(zip(("path", "disk_path"), folders, strict=True))}
    engine = start_engine(llama, kv_connector_config=store)
    engine.generate(A, max_tokens=1, cache_salt="gone")
    contents = [page.read_bytes()[:256] for page in stored_pages(folders[0]).values()]
    engine.steer("pin", A, cache_salt="gone")
    engine.generate(B, max_tokens=1, cache_salt="stays")

    def copies():
        data = b"".join(file.read_bytes() for file in tmp_path.glob("*/*/data/*"))
        return sum(map(data.count, contents))

    assert copies() == 2 * 8
    assert (engine.steer("delete", cache_salt="gone").count, copies()) == (3 * 8, 0)
    assert engine.steer("release", A, cache_salt="gone").count == 0
    assert engine.generate(B, cache_salt="stays").cached == CachedTokens(device=8 * BLOCK)
    assert engine.generate(A, cache_salt="gone").cached == NOTHING
    engine.engine.reset_cache()
    assert engine.generate(A, cache_salt="gone").cached == IN_POOL, "a later request is stored as usual"
    for folder in folders:
        check_accounts(folder)


@pytest.mark.parametrize("named", [(), A], ids=["salt", "prompt"])
def test_a_running_request_gets_its_answer_and_leaves_nothing(named, llama, start_engine, tmp_path):
    engine = start_engine(llama, pool=tmp_path, max_num_tokens=2 * BLOCK)
    running = engine.submit(A, max_tokens=40, cache_salt="s")
    engine.run_until(lambda: engine.metric("prompt_tokens_computed_total"))
    assert engine.steer("delete", named, cache_salt="s").refusal is None
    engine.finish(running)
    engine.drain()
    assert running.tokens == reference_tokens(llama, A, 40)
    assert (stored_pages(tmp_path), engine.generate(A, cache_salt="s").cached) == ({}, NOTHING)


def test_a_save_in_flight_on_another_server_does_not_bring_a_salt_back(pool, llama, start_engine):
    saving, deleting = start_engine(llama, **pool), start_engine(llama, **pool)
    store, thaw = saving.worker.client._store, threading.Event()
    write = store.write
    store.write = lambda *arguments: thaw.wait(60) and write(*arguments)
    saving.finish(saving.submit(A, max_tokens=1, cache_salt="s"), saving.submit(A, max_tokens=1, cache_salt="other"))
    deleting.steer("delete", cache_salt="s")
    thaw.set()
    saving.drain()
    assert saving.metric("pool_pages_shed_total") == 8
    assert [deleting.generate(A, cache_salt=salt).cached for salt in ("s", "other")] == [NOTHING, IN_POOL]


@pytest.mark.parametrize("named", [(), A], ids=["salt", "prompt"])
@pytest.mark.parametrize(("host", "disk", "source"), [(100, 0, "host"), (9, 100, "disk")])
def test_a_deletion_reaches_the_tiers(host, disk, source, named, llama, start_engine, tmp_path):
    engine = start_engine(llama, cache=tiers(tmp_path, host, disk))
    for prompt, salt in ((A, "gone"), (A, "stays"), (B, None), (C, None)):
        engine.generate(prompt, max_tokens=1, cache_salt=salt)
    assert engine.steer("lookup", A, cache_salt="gone").cached == CachedTokens(**{source: 8 * BLOCK})
    assert engine.steer("delete", named, cache_salt="gone").count >= 8
    assert [engine.generate(A, cache_salt=salt).cached.total for salt in ("stays", "gone")] == [8 * BLOCK, 0]


def test_each_attention_owner_is_asked(llama, start_engine):
    engine = start_engine(llama, tensor_parallel_size=2, enable_attention_dp=True)
    engine.generate_all([A, B], max_tokens=1, cache_salt="s")
    assert engine.own_metric("prompt_tokens_computed_total") == len(A)
    assert [engine.steer("lookup", each, cache_salt="s").cached.device for each in (A, B)] == [8 * BLOCK] * 2
    assert engine.steer("delete", cache_salt="s").count >= 2 * 8
    assert [each.cached for each in engine.generate_all([A, B], cache_salt="s")] == [NOTHING] * 2
    assert "has none" in engine.steer("pin", A).refusal.message


def test_no_server_hits_a_deleted_salt_and_other_hits_are_unchanged(pool, llama, start_engine):
    def hits():
        engine.engine.reset_cache()
        answers = [engine.generate(A, max_tokens=2, cache_salt=salt) for salt in ("gone", "stays", None)]
        assert [each.tokens for each in answers] == [reference_tokens(llama, A, 2)] * 3
        return [each.cached for each in answers]

    engine, other = start_engine(llama, **pool), start_engine(llama, **pool)
    assert [hits(), hits()] == [[NOTHING] * 3, [IN_POOL] * 3]
    assert other.steer("lookup", A, cache_salt="gone").cached == IN_POOL
    assert other.steer("pin", A, cache_salt="gone").count == 8 * BLOCK
    assert other.steer("delete", cache_salt="gone").count == 8
    assert [hits(), hits()] == [[NOTHING, IN_POOL, IN_POOL], [IN_POOL] * 3], "a later request is stored as usual"
    assert other.steer("delete", A, cache_salt="stays").count == 8
    assert hits() == [IN_POOL, NOTHING, IN_POOL]


@pytest.mark.parametrize("shared", [False, True])
def test_a_folder_that_others_can_write_to_is_changed_only_if_it_is_shared(shared, llama, start_engine, tmp_path):
    engine = start_engine(llama, kv_connector_config={"folder_store": {"path": tmp_path, "shared": shared}})
    engine.generate(A, max_tokens=1, cache_salt="s")
    (tmp_path / "kvrelay-v2").chmod(0o777)
    answers = [engine.steer(*call, cache_salt="s") for call in (("release", A), ("delete",))]
    assert [each.refusal is None for each in answers] == [shared] * 2
    assert len(stored_pages(tmp_path)) == (0 if shared else 8)


def test_a_store_that_fails_costs_the_call_and_not_the_engine(llama, start_engine, tmp_path):
    engine = start_engine(llama, pool=tmp_path)
    engine.generate(A, cache_salt="s")
    next(tmp_path.glob("*/index.db")).unlink()
    assert engine.steer("delete", cache_salt="s").refusal.kind == "unavailable"
    assert engine.generate(B).tokens == reference_tokens(llama, B)


@pytest.mark.parametrize("small_pool", ["folder"], indirect=True)
def test_retention_outlasts_a_pin_that_is_released_or_expires(small_pool, llama, start_engine):
    engine, [before, during, expired, plain] = start_engine(llama, **small_pool()), [prompt_of(6, n) for n in range(4)]
    engine.generate_all([before, expired], max_tokens=1, **keeping())
    engine.generate_all([during, plain], max_tokens=1)
    assert [engine.steer("pin", each).count for each in (before, during, plain)] == [6 * BLOCK] * 3
    assert engine.steer("pin", expired, ttl_seconds=0.001).count == 6 * BLOCK
    engine.generate(during, max_tokens=1, **keeping())
    assert [engine.steer("release", each).count for each in (before, during, plain)] == [6] * 3
    pass_traffic(engine)
    assert [hit(engine, llama, each).pool for each in (before, during, expired, plain)] == [6 * BLOCK] * 3 + [0]
