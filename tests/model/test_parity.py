"""Every architecture against transformers' `generate`, token for token, on prompts several windows long."""

from functools import partial

import pytest
import torch
from transformers import AutoConfig

from kvrelay.bench.model_shape import ModelShape
from kvrelay.checkpoint.architectures import decoder_section
from kvrelay.checkpoint.families import FAMILIES, WRAPPERS
from kvrelay.core.request import CachedTokens
from tests.support.engines import whole_blocks
from tests.support.models import WINDOW, edited_copy, random_prompt, reference_model, reference_tokens, save_tiny_model
from tests.support.parity import check_preempted

SERVED = [*FAMILIES, *(name for name in WRAPPERS if name != "idefics3")]
ATTENTION_ONLY = [
    name for name in SERVED if not FAMILIES[decoder_section({"model_type": name})["model_type"]].is_hybrid
]


@pytest.mark.parametrize("model_type", ATTENTION_ONLY)
def test_a_batch_equals_transformers_cold_from_the_pool_and_preempted(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    prompts = [random_prompt(length, seed=length) for length in (1, 30, 4 * WINDOW + 5)]
    expected = [reference_tokens(model, prompt, 20) for prompt in prompts]

    engine = start_engine(model, pool=tmp_path, max_num_tokens=37)
    cold = engine.generate_all(prompts, max_tokens=20)
    hits = start_engine(model, pool=tmp_path, overlap=True).generate_all(prompts, max_tokens=20)

    assert [answer.tokens for answer in cold] == expected
    assert [answer.tokens for answer in hits] == expected
    assert [answer.cached for answer in cold] == [CachedTokens()] * 3
    assert [answer.cached for answer in hits] == [CachedTokens(pool=whole_blocks(prompt)) for prompt in prompts]
    assert engine.ready.kv_bytes_per_token == ModelShape.read(str(model), "auto").kv_bytes_per_token
    check_preempted(start_engine, model, partial(reference_tokens, model))


@pytest.mark.parametrize("model_type", SERVED)
def test_logprobs_equal_transformers(model_type, tiny_model, start_engine):
    """Finer than tokens: it would show a soft cap or a sink that is left out."""
    model, prompt = tiny_model(model_type), random_prompt(600)
    expected = reference_model(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(5)

    top = start_engine(model).generate(prompt, max_tokens=1, logprobs=5).logprobs[0].top

    assert [token for token, _ in top] == expected.indices.tolist()
    assert [value for _, value in top] == pytest.approx(expected.values.tolist(), abs=2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_pool_hit_in_half_precision_equals_a_local_hit(dtype, llama, start_engine, tmp_path):
    prompt = random_prompt(100)
    a, b = (start_engine(llama, pool=tmp_path, dtype=dtype) for _ in range(2))
    cold, local, remote = (engine.generate(prompt, logprobs=1) for engine in (a, a, b))

    assert (local.cached, remote.cached) == (CachedTokens(device=96), CachedTokens(pool=96))
    assert remote.logprobs == local.logprobs
    assert remote.logprobs[0].chosen == pytest.approx(cold.logprobs[0].chosen, abs=0.1)


def test_sliding_layers_of_qwen_follow_its_config(start_engine, tmp_path):
    model = save_tiny_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=1)
    prompt = random_prompt(100)
    assert start_engine(model).generate(prompt).tokens == reference_tokens(model, prompt)


@pytest.mark.parametrize("head_dim", [16, None])
def test_mistral_with_layer_types_has_windows_only_where_they_say(head_dim, tiny_model, start_engine, tmp_path):
    """transformers loads it as another class, Ministral's."""
    model, prompt = tiny_model("ministral"), random_prompt(4 * WINDOW)
    labelled = edited_copy(model, tmp_path / "labelled", model_type="mistral", head_dim=head_dim)
    cold, hit = (start_engine(labelled, pool=tmp_path / "pool").generate(prompt) for _ in range(2))

    assert cold.tokens == hit.tokens == reference_tokens(model, prompt)
    assert hit.cached == CachedTokens(pool=whole_blocks(prompt))
    assert AutoConfig.from_pretrained(labelled).model_type in SERVED
