"""The attention module of compiled layers, against transformers' own. It is the same arithmetic on the CPU."""

import pytest

from kvrelay.core.request import CachedTokens
from kvrelay.model.merged_projections import merge_projections
from tests.support.models import random_prompt, reference_tokens, save_tiny_model

SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", {}), ("llama", {"attention_bias": True}), ("qwen2", SLIDING), ("qwen3", SLIDING)],
)
def test_merged_layers_equal_transformers_and_share_pages_with_others(model_type, changes, start_engine, tmp_path):
    folder, prompt = save_tiny_model(tmp_path / "model", model_type, **changes), random_prompt(100)
    merged, plain = (start_engine(folder, pool=tmp_path / "pool", max_num_tokens=37) for _ in range(2))
    decoder = merged.engine._executor.model.module.model
    merge_projections(decoder)

    cold, hit = merged.generate(prompt), plain.generate(prompt)

    assert cold.tokens == hit.tokens == reference_tokens(folder, prompt)
    assert (cold.cached, hit.cached) == (CachedTokens(), CachedTokens(pool=96))
    attention = decoder.layers[0].self_attn
    weights = (attention.qkv_weight, attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight)
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
