"""Pages that one SGLang cache saves, as another then has them."""

import pytest
import torch

from tests.engines.sglang.caches import PAGE, WINDOW
from tests.support.models import random_prompt

LAYOUTS = ("page_first", "layer_first", "page_first_direct", "page_head")
PROMPT = random_prompt(20 * PAGE)


@pytest.mark.parametrize(
    ("kind", "layout"), [*(("mha", each) for each in LAYOUTS), *(("mla", each) for each in LAYOUTS[:3])]
)
def test_each_host_layout_saves_for_the_default_one_and_loads_from_it(kind, layout, pool, start):
    this, default = start(pool, kind=kind, layout=layout), start(pool, kind=kind)
    for seed, (writer, reader) in enumerate([(this, default), (default, this)]):
        prompt = random_prompt(len(PROMPT), seed)
        computed = writer.compute(prompt)
        assert reader.prefetch(prompt + random_prompt(40, 9)) == len(prompt)
        assert torch.equal(reader.prefetched(), computed["kv"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_with_a_window_loads_only_the_last_window(layout, pool, start):
    computed = start(pool, kind="swa").compute(PROMPT)
    reader = start(pool, kind="swa", layout=layout)
    assert reader.prefetch(PROMPT + random_prompt(40, 9)) == len(PROMPT)
    assert torch.equal(reader.prefetched(), computed["kv"])
    assert torch.equal(reader.prefetched("swa"), computed["swa"][:, -WINDOW:])
    assert reader.counter("pages_loaded") == (len(PROMPT) + 2 * WINDOW) // PAGE


def test_a_hit_ends_where_a_whole_window_is_stored(folder_pool, start):
    writer, reader = start(folder_pool, kind="swa"), start(folder_pool, kind="swa")
    computed = writer.compute(PROMPT)
    writer.connection.store.remove([writer.page_name(PROMPT, block, group=2).key for block in (3, 18)])
    assert reader.prefetch(PROMPT) == 18 * PAGE
    assert torch.equal(reader.prefetched("swa"), computed["swa"][:, 18 * PAGE - WINDOW : 18 * PAGE])
    assert reader.operation.pool_storage_result.restorable_prefix_pages == [1, 2, 3, *range(7, 19)]


def test_a_shared_head_is_a_hit(pool, start):
    computed, reader = start(pool).compute(PROMPT), start(pool)
    assert reader.prefetch(PROMPT[: 7 * PAGE + 3] + random_prompt(100, 9)) == 7 * PAGE
    assert torch.equal(reader.prefetched(), computed["kv"][:, : 7 * PAGE])
    assert (reader.counter("lookups"), reader.counter("hits")) == (1, 1)


def test_a_prefix_of_several_batches(pool, start):
    prompt = random_prompt(200 * PAGE)
    computed, reader = start(pool | {"hicache_storage_pass_prefix_keys": True}).compute(prompt), start(pool)
    assert reader.prefetch(prompt) == len(prompt)
    assert torch.equal(reader.prefetched(), computed["kv"])


def test_a_folder_too_small_for_a_prompt_keeps_its_head(folder_pool, start):
    pool, prompt = (
        folder_pool | {"max_size": "1MiB", "hicache_storage_pass_prefix_keys": True},
        random_prompt(250 * PAGE),
    )
    start(pool).compute(prompt)
    assert 64 * PAGE < start(pool).prefetch(prompt) < len(prompt)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float16", "auto"), ("float32", "auto"), ("float8_e4m3fn", "fp8_e4m3"), ("float8_e5m2", "fp8_e5m2")],
)
def test_each_kv_dtype(dtype, name, folder_pool, start):
    options = {"dtype": getattr(torch, dtype), "kv_cache_dtype": name}
    computed, reader = start(folder_pool, **options).compute(PROMPT), start(folder_pool, **options)
    assert reader.prefetch(PROMPT) == len(PROMPT)
    assert torch.equal(reader.prefetched(), computed["kv"])


def test_roles(folder_pool, start):
    producer, consumer = (start(folder_pool | {"role": role}) for role in ("producer", "consumer"))
    other = random_prompt(len(PROMPT), 1)
    start(folder_pool).compute(PROMPT)
    consumer.compute(other)
    assert (producer.prefetch(PROMPT), consumer.prefetch(PROMPT)) == (0, len(PROMPT))
    assert start(folder_pool).prefetch(other) == 0
