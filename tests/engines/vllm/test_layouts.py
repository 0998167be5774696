"""vLLM's own code lays these caches out as it would on a GPU. Only their memory is the CPU's."""

from itertools import product
from types import SimpleNamespace

import torch

from tests.engines.vllm.engines import BLOCK, whole_blocks
from tests.engines.vllm.models import save_model
from tests.support.models import random_prompt

LAYERS, BLOCKS, HEADS, DIM = ["first", "second"], 5, 2, 16


def describe_cuda_cache(layout, kernel_block_size, backend, dtype=torch.bfloat16):
    """vLLM's views of a cache that is full of noise, and what we make of them."""
    from vllm.v1 import kv_cache_interface as vllm

    from kvrelay.vllm.layout import describe

    spec = vllm.FullAttentionSpec(block_size=BLOCK, num_kv_heads=HEADS, head_size=DIM, dtype=dtype)
    raw = torch.randint(0, 64, (len(LAYERS) * BLOCKS * spec.page_size_bytes,), dtype=torch.int8)
    layer_stride, block_stride, *_ = vllm.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    tensor = vllm.KVCacheTensor(len(raw), LAYERS, layer_stride, block_stride)
    views = vllm.create_kv_cache_views(raw, spec, BLOCKS, layout, tensor, kernel_block_size)
    cache = vllm.KVCacheConfig(BLOCKS, [tensor], [vllm.KVCacheGroupSpec(LAYERS, spec)], kv_cache_layout=layout.name)
    layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend), kv_cache_dtype="auto")
    config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(LAYERS, layer)))
    return views, describe(config, cache, [LAYERS], dict(zip(LAYERS, views, strict=True)))


def stored_kv(cache, page):
    """[heads, layers, K and V, tokens, dim], through the pool's real copy."""
    from kvrelay.connector import PageRef
    from kvrelay.pool.transfer.devices import pool_device

    spec, mover = cache.layout.spec, pool_device(torch.device("cpu")).mover(cache.layout)
    stored = torch.zeros(spec.page_bytes, dtype=torch.uint8)
    mover.save([PageRef(0, 0, b"", page)], [0], [stored.data_ptr()])
    return stored[: spec.kv_bytes].view(torch.bfloat16).view(HEADS, len(LAYERS), 2, BLOCK, DIM)


def test_each_cuda_layout_gives_the_stored_order():
    from vllm.v1.kv_cache_layout import KVCacheLayout

    whole, split = product(KVCacheLayout, [BLOCK]), product([KVCacheLayout.LBNHC, KVCacheLayout.LBHNC], [BLOCK // 2])
    for layout, size in [*whole, *split]:
        views, cache = describe_cuda_cache(layout, size, "FLASH_ATTN")
        assert cache.private_format is None
        stored = stored_kv(cache, page=3)
        for layer, token in product(range(len(LAYERS)), range(BLOCK)):
            block, offset = divmod(3 * BLOCK + token, size)  # its slot, as the attention kernels find it
            key, value = views[layer].transpose(1, 2)[block, offset].split(DIM, dim=-1)
            assert torch.equal(stored[:, layer, 0, token], key) and torch.equal(stored[:, layer, 1, token], value)


def test_a_format_that_we_do_not_know_is_named_by_all_that_shapes_it():
    from vllm.v1.kv_cache_layout import KVCacheLayout

    nhd, hnd = KVCacheLayout.LBNHC, KVCacheLayout.LBHNC
    caches = [(nhd, 32, "NEW"), (hnd, 32, "NEW"), (nhd, 16, "NEW"), (nhd, 32, "NEWER")]
    caches.append((nhd, 32, "FLASH_ATTN", torch.uint8))
    formats = {describe_cuda_cache(*each)[1].private_format for each in caches}
    assert len(formats - {None}) == len(caches)


def test_latent_attention(folder, start_vllm, tmp_path):
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64}
    dense = {"q_lora_rank": None, "first_k_dense_replace": 2, "num_key_value_heads": 4, "n_routed_experts": 4}
    model, prompt = save_model(tmp_path / "model", "deepseek_v2", **shape, **dense), random_prompt(200)
    engine = start_vllm(model, folder, block_size=16, dtype="bfloat16", enable_prefix_caching=False)
    cold, pooled = engine.generate(prompt, max_tokens=2), engine.generate(prompt, max_tokens=2)
    assert (cold.cached, pooled.cached, pooled.tokens) == (0, whole_blocks(prompt), cold.tokens)
    torch.testing.assert_close(pooled.logprobs, cold.logprobs, atol=0.1, rtol=0)
