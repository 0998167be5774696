"""Gemma 4, whose layers differ in their heads and share KV. `test_parity.py` has what it shares with every family."""

import json
from functools import partial

import pytest
import torch
from transformers import DynamicCache

from kvrelay.bench.model_shape import ModelShape
from kvrelay.checkpoint import gemma4
from kvrelay.checkpoint.checks import check_checkpoint
from kvrelay.core.layout import CacheSpec, HeadShape
from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.errors import ConfigError, RequestError
from kvrelay.frontend.text.chat import for_template
from kvrelay.model.load import read_module
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.capture import NOT_IN_A_GRAPH, calls_of_a_decode
from tests.support.engines import BLOCK
from tests.support.models import edited_copy, random_prompt, reference_model, reference_tokens, save_tiny_model
from tests.support.pages import stored_pages
from tests.support.parity import check_followed_and_apart, check_handed_off, check_preempted, check_shared
from tests.support.quantized import save_quantized

PROMPTS = [random_prompt(30), random_prompt(150, seed=1)]
SLIDING, FULL = "sliding_attention", "full_attention"
LIKE_E4B = {"attention_k_eq_v": False, "enable_moe_block": False, "num_key_value_heads": 2, "global_head_dim": 32}
LIKE_31B = {"enable_moe_block": False, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
ON_GPU = {"device": "cuda", "max_batch_size": 4, "max_num_tokens": 64}


@pytest.fixture
def model(tiny_model):
    return tiny_model("gemma4_text")


@pytest.mark.parametrize(
    ("changes", "settings"),
    [({}, {}), ({}, {"moe_expert_parallel_size": 2}), (LIKE_E4B, {}), (LIKE_31B, {"enable_attention_dp": True})],
    ids=["experts", "whole experts", "dense", "attention DP"],
)
def test_two_ranks_and_one_read_each_others_pages(changes, settings, start_engine, tmp_path):
    model = save_tiny_model(tmp_path / "model", "gemma4", tie_word_embeddings=True, **changes)
    two = start_engine(model, pool=tmp_path / "pool", tensor_parallel_size=2, **settings)
    one = start_engine(model, pool=tmp_path / "pool")
    check_shared(two, one, PROMPTS, partial(reference_tokens, model))
    check_shared(one, two, [random_prompt(100, seed=2)], partial(reference_tokens, model))


@pytest.mark.mooncake
def test_a_prompt_is_handed_off_between_sizes(model, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    check_handed_off(start_engine, model, PROMPTS[:2], partial(reference_tokens, model))


def test_a_hit_that_ends_inside_a_block_copies_its_slots_in_every_shape(model, start_engine):
    engine, first = start_engine(model), random_prompt(3 * BLOCK + 1)
    second = first[: 2 * BLOCK + 5] + random_prompt(3, seed=1)
    engine.generate(first)
    answer = engine.generate(second)
    assert (answer.tokens, answer.cached) == (reference_tokens(model, second), CachedTokens(device=2 * BLOCK + 5))


def test_pages_hold_each_layers_kv_once_in_the_documented_order(model, start_engine, tmp_path):
    prompt, cache = random_prompt(BLOCK + 1), DynamicCache()
    start_engine(model, pool=tmp_path).generate(prompt, max_tokens=1)
    reference_model(model)(torch.tensor([prompt[:BLOCK]]), past_key_values=cache, use_cache=True)
    kv = [torch.stack([layer.keys[0], layer.values[0]], dim=1).detach() for layer in cache.layers]
    groups = [[kv[0], kv[2]], [kv[3], torch.zeros_like(kv[3])], [kv[1]], [kv[4]]]
    pages = [
        torch.frombuffer(bytearray(page.read_bytes()[: -2 * 8]), dtype=torch.float32)
        for page in stored_pages(tmp_path).values()
    ]

    assert len(pages) == len(groups)
    for expected in (torch.stack(layers, dim=1).flatten() for layers in groups):
        assert sum(torch.allclose(page, expected, atol=1e-3) for page in pages) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"top_k_experts": 1},
        {"rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6}}},
    ],
    ids=str,
)
def test_a_config_that_means_other_kv_is_followed_and_shares_none(changes, model, start_engine, tmp_path):
    if sections := changes.get("rope_parameters"):
        changes = {"rope_parameters": json.loads((model / "config.json").read_text())["rope_parameters"] | sections}
    other = edited_copy(model, tmp_path / "other", **changes)
    check_followed_and_apart(start_engine, model, other, PROMPTS[1], tmp_path / "pool")


def test_the_published_form_is_the_same_model(tiny_model, start_engine, tmp_path):
    """It has other keys for the full layers, and projections that its sharing layers never use."""
    saved = tiny_model("gemma4")
    text = json.loads((saved / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    text |= {"global_head_dim": 64, "num_global_key_value_heads": 2, "expert_intermediate_size": None}
    unused = {"model.language_model.layers.5.self_attn.k_proj.weight": torch.ones(64, 64)}
    published = edited_copy(saved, tmp_path / "published", unused, text_config=text)

    engines = (start_engine(each, pool=tmp_path / "pool") for each in (saved, published))
    check_shared(*engines, PROMPTS, partial(reference_tokens, saved))


def published_config(hidden, layers, period, heads, kv_heads, **others):
    text = {"model_type": "gemma4_text", "hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": 262144}
    text |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256, "global_head_dim": 512}
    text |= {"layer_types": ([SLIDING] * (period - 1) + [FULL]) * (layers // period), **others}
    return {"model_type": "gemma4", "dtype": "bfloat16", "text_config": text}


LARGE = {"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
E2B = published_config(1536, 35, 5, 8, 1, intermediate_size=6144, num_kv_shared_layers=20, use_double_wide_mlp=True)
E4B = published_config(2560, 42, 6, 8, 2, intermediate_size=10240, num_kv_shared_layers=18)
A4B = published_config(2816, 30, 6, 16, 8, intermediate_size=2112, num_global_key_value_heads=2, **LARGE, **EXPERTS)
DENSE = published_config(5376, 60, 6, 32, 16, intermediate_size=21504, num_global_key_value_heads=4, **LARGE)


@pytest.mark.parametrize(
    ("config", "parts", "layers_in_groups", "padding"),
    [
        (E2B, 1, [6, 6, 3], 0),
        (E4B, 2, [4] * 5 + [2, 2], 0),
        (A4B, 2, [3] * 8 + [1, 5], 20480),
        (DENSE, 4, [5] * 10 + [10], 0),
    ],
    ids=["E2B", "E4B", "26B-A4B", "31B"],
)
def test_the_published_sizes_have_the_documented_pages(config, parts, layers_in_groups, padding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = read_module(tmp_path, "auto", torch.device("meta"), "dummy", "eager").model.layers
    keys = [layer.self_attn.k_proj for layer in layers if not layer.self_attn.is_kv_shared_layer]
    own = [each for each in gemma4.read_layers(config["text_config"]) if each.has_own_kv]
    spec = CacheSpec.of_layers(
        {index: (each.window, HeadShape(each.kv_heads, each.head_dim)) for index, each in enumerate(own)},
        32,
        "bfloat16",
    )

    assert (spec.num_kv_heads, [len(group.layers) for group in spec.groups]) == (parts, layers_in_groups)
    assert ModelShape.read(str(tmp_path), "auto").kv_bytes_per_token == sum(4 * k.out_features for k in keys) + padding


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"layer_types": [FULL] + [SLIDING] * 6}, "the last layer of gemma4_text must have full_attention"),
        ({"num_kv_shared_layers": 6}, "num_kv_shared_layers leaves no layer"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "sliding_window is not supported in per_layer_config"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"rope_parameters": {FULL: {"rope_type": "yarn", "factor": 2}}}, "RoPE type yarn"),
        ({"quantization_config": {"quant_method": "fp8"}}, "not supported in Gemma 4's mixture of experts"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(changes, words, model, tmp_path):
    with pytest.raises(ConfigError, match=words):
        check_checkpoint(edited_copy(model, tmp_path, **changes))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"speculative_config": {"decoding_type": "MTP"}}, "speculative_config is not supported with Gemma 4"),
        ({"quantization": "fp8"}, "quantization is not supported with Gemma 4's mixture"),
        ({"tensor_parallel_size": 4}, r"does not divide the model's 2 and 4 KV heads.*one of 1, 2"),
    ],
)
def test_what_does_not_work_with_it_is_refused(settings, words, model, start_engine):
    with pytest.raises(ConfigError, match=words):
        start_engine(model, **settings)


def test_audio_is_refused_by_name():
    message = {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]}
    with pytest.raises(RequestError, match=r"audio and video are not supported.*input_audio"):
        for_template(message, reads_images=False)


def test_an_adapter_equals_peft(model, start_engine, tmp_path):
    adapter, prompt = save_adapter(tmp_path, model, exclude_modules=["per_layer_model_projection"]), PROMPTS[0]
    answer = start_engine(model, lora_adapters={"a": adapter}).generate(prompt, adapter="a")
    assert peft_tokens(model, adapter, prompt) == answer.tokens != reference_tokens(model, prompt)


def test_a_dense_one_in_4_bits_equals_the_weights_that_it_means(start_engine, tmp_path):
    model = save_quantized(tmp_path, "compressed-int4", "gemma4", **LIKE_31B)
    check_shared(*(start_engine(model.folder, pool=tmp_path / "pool") for _ in range(2)), PROMPTS[:1], model.tokens)


def test_a_step_can_be_captured(model, start_engine, monkeypatch):
    assert not calls_of_a_decode(start_engine(model), monkeypatch) & NOT_IN_A_GRAPH


@pytest.mark.gpu
def test_on_a_gpu_with_the_published_head_sizes_it_equals_transformers(start_engine, tmp_path):
    model = save_tiny_model(tmp_path / "model", "gemma4", head_dim=256, global_head_dim=512)
    on_gpu, on_cpu = (start_engine(model, pool=tmp_path / "pool", **each) for each in (ON_GPU, {}))
    check_shared(on_gpu, on_cpu, PROMPTS, partial(reference_tokens, model))
    check_shared(on_cpu, on_gpu, [random_prompt(100, seed=2)], partial(reference_tokens, model))
    check_preempted(start_engine, model, partial(reference_tokens, model), **ON_GPU)
