"""What is particular to models with latent attention. `test_parity.py` has them among all the others."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.bench.model_shape import ModelShape
from kvrelay.checkpoint.checks import check_checkpoint
from kvrelay.connector import CacheSpec, ConnectorContext
from kvrelay.core.layout import LayerGroup
from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.errors import ConfigError
from kvrelay.model.load import read_module
from kvrelay.pool.keys import KeySpace
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.engines import BLOCK
from tests.support.models import edited_copy, random_prompt, reference_model, reference_tokens, save_tiny_model
from tests.support.pages import stored_pages
from tests.support.parity import check_followed_and_apart, check_handed_off, check_preempted, check_shared
from tests.support.quantized import save_quantized

LATENT = ("deepseek_v3", "glm4_moe_lite")
PROMPTS = [random_prompt(length, seed=length) for length in (1, 30, 150)]
OTHERS = [random_prompt(length, seed=length) for length in (40, 101)]
ON_GPU = {"device": "cuda", "max_batch_size": 4, "max_num_tokens": 64}
FLASH = Path(__file__).parents[2] / "examples" / "glm-4.7-flash-shape"


@pytest.fixture
def deepseek(tiny_model):
    return tiny_model("deepseek_v3")


@pytest.mark.parametrize(
    ("model_type", "pool"),
    [("deepseek_v3", "folder"), pytest.param("glm4_moe_lite", "mooncake", marks=pytest.mark.mooncake)],
    indirect=["pool"],
)
def test_two_ranks_store_one_copy_that_any_size_reads(model_type, pool, tiny_model, start_engine):
    model = tiny_model(model_type)
    two, one = start_engine(model, tensor_parallel_size=2, max_num_tokens=37, **pool), start_engine(model, **pool)
    expect = partial(reference_tokens, model)

    check_shared(two, one, PROMPTS, expect)
    assert two.metric("pool_pages_saved_total") == sum((len(prompt) + 11) // BLOCK for prompt in PROMPTS)
    check_shared(one, two, OTHERS, expect)
    assert two.ready.kv_bytes_per_token == one.ready.kv_bytes_per_token == 2 * (32 + 8) * 4
    assert two.metric("pages_in_use") == two.metric("pool_pages_rejected_total") == 0


@pytest.mark.parametrize("model_type", LATENT)
def test_attention_dp_owners_share_pages_with_one_rank(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    owners = start_engine(model, pool=tmp_path, tensor_parallel_size=2, enable_attention_dp=True)
    one = start_engine(model, pool=tmp_path)
    check_shared(owners, one, PROMPTS, partial(reference_tokens, model))
    check_shared(one, owners, OTHERS, partial(reference_tokens, model))


@pytest.mark.mooncake
def test_a_prompt_is_handed_off_between_sizes(deepseek, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    check_handed_off(start_engine, deepseek, OTHERS[:2], partial(reference_tokens, deepseek))


def test_a_size_that_does_not_divide_the_heads_is_refused(deepseek, start_engine):
    with pytest.raises(ConfigError, match="size 3 does not divide the model's 4 heads; use one of 1, 2, 4"):
        start_engine(deepseek, tensor_parallel_size=3)


def test_a_page_holds_the_latent_in_the_documented_order(deepseek, start_engine, tmp_path):
    prompt, reference = random_prompt(BLOCK + 1), reference_model(deepseek).model
    start_engine(deepseek, pool=tmp_path).generate(prompt, max_tokens=1)
    [page] = stored_pages(tmp_path).values()
    key, value = torch.frombuffer(bytearray(page.read_bytes()[:-8]), dtype=torch.float32).view(2, 2, BLOCK, 20)[0]

    layer, x = reference.layers[0], reference.embed_tokens(torch.tensor(prompt[:BLOCK]))
    compressed, pairs = layer.self_attn.kv_a_proj_with_mqa(layer.input_layernorm(x)).split([32, 8], dim=1)
    cos, sin = (each[0, :, :4] for each in reference.rotary_emb(x, torch.arange(BLOCK)[None]))
    turned = torch.complex(pairs[:, 0::2], pairs[:, 1::2]) * torch.complex(cos, sin)
    first, second = layer.self_attn.kv_a_layernorm(compressed).chunk(2, dim=1)
    torch.testing.assert_close(key, torch.cat([first, turned.real], dim=1), atol=1e-4, rtol=0)
    torch.testing.assert_close(value, torch.cat([second, turned.imag], dim=1), atol=1e-4, rtol=0)


def test_a_key_says_that_its_page_is_a_latent_and_names_no_rank():
    def key(rank, size, *, is_latent):
        spec = CacheSpec((LayerGroup((0,)),), BLOCK, 1, 288, "bfloat16", is_latent=is_latent)
        return KeySpace(ConnectorContext(spec, "model", {}, rank, size), None, None).key(0, bytes(32))

    assert key(0, 1, is_latent=True) == key(3, 4, is_latent=True) != key(0, 1, is_latent=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_interleave": False},
        {"rope_scaling": {"mscale": 0.7, "mscale_all_dim": 1.3}},
        {"qk_nope_head_dim": 16, "routed_scaling_factor": 1.5},
    ],
    ids=str,
)
def test_a_config_that_means_other_latents_is_followed_and_shares_none(changes, deepseek, start_engine, tmp_path):
    if scaling := changes.get("rope_scaling"):
        changes = {"rope_parameters": json.loads((deepseek / "config.json").read_text())["rope_parameters"] | scaling}
    other = edited_copy(deepseek, tmp_path / "other", **changes)
    check_followed_and_apart(start_engine, deepseek, other, PROMPTS[2], tmp_path / "pool")


def test_kimi_k2_as_published_is_served_without_its_own_code(start_engine, tmp_path):
    yarn = {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    yarn["original_max_position_embeddings"] = 128
    parameters = {"rope_type": "yarn", "rope_theta": 50000.0, **yarn}
    plain = save_tiny_model(tmp_path / "plain", "deepseek_v3", rope_parameters=parameters, n_group=1)
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": 0.3 * torch.rand(4)}
    meant = edited_copy(plain, tmp_path / "meant", bias)
    kimi = edited_copy(
        meant,
        tmp_path / "kimi",
        {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
        model_type="kimi_k2",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        **dict.fromkeys(("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", "dtype")),
        rope_theta=50000.0,
        rope_scaling={"type": "yarn", **yarn},
        torch_dtype="float32",
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
        seq_aux=True,
    )
    (kimi / "own.py").write_text("raise SystemExit('the code of a checkpoint was run')")

    engines = (start_engine(kimi, pool=tmp_path / "pool") for _ in range(2))
    check_shared(*engines, PROMPTS, partial(reference_tokens, meant))
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in load_file(kimi / "model.safetensors")


@pytest.mark.parametrize(
    "changes",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"index_topk": 2048},
        {"kv_lora_rank": 31},
        {"qk_rope_head_dim": 0},
    ],
    ids=str,
)
def test_what_transformers_would_ignore_is_refused(changes, deepseek, tmp_path):
    with pytest.raises(ConfigError, match=f"{min(changes)} .* is not supported"):
        check_checkpoint(edited_copy(deepseek, tmp_path, **changes))


@pytest.mark.parametrize(("name", "model_type"), [("compressed-weights", LATENT[0]), ("awq", LATENT[1])])
def test_a_quantized_checkpoint_equals_the_weights_that_it_means(name, model_type, start_engine, tmp_path):
    model = save_quantized(tmp_path, name, model_type)
    assert load_file(model.folder / "model.safetensors").keys() > {
        f"model.layers.0.self_attn.{part}.{'qweight' if name == 'awq' else 'weight_scale'}"
        for part in ("kv_b_proj", "kv_a_proj_with_mqa")
    }
    check_shared(*(start_engine(model.folder, pool=tmp_path / "pool") for _ in range(2)), OTHERS, model.tokens)


def test_fp8_by_block_as_deepseek_publishes_it_on_one_rank_and_two(start_engine, tmp_path):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64, "q_lora_rank": 32}
    model = save_quantized(tmp_path, "fp8-block", "deepseek_v3", **sizes)
    engines = (start_engine(model.folder, pool=tmp_path / "pool", tensor_parallel_size=size) for size in (2, 1))
    check_shared(*engines, OTHERS[:1], model.tokens)


def test_fp8_at_load_leaves_the_absorbed_matrix_plain(deepseek, start_engine):
    plain, rounded = (start_engine(deepseek, **settings) for settings in ({}, {"quantization": "fp8"}))
    scores = [each.generate(PROMPTS[1], max_tokens=1, prompt_logprobs=0).prompt_logprobs for each in (plain, rounded)]
    errors = torch.tensor([a.chosen - b.chosen for a, b in zip(*scores, strict=True) if a]).abs()
    assert 0 < errors.median() < 0.3


def test_adapters_apply_to_every_projection_but_the_absorbed_one(deepseek, start_engine, tmp_path):
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    adapter, prompt = save_adapter(tmp_path / "a", deepseek, target_modules=targets), PROMPTS[1]
    engine = start_engine(deepseek, lora_adapters={"a": adapter})
    adapted, base = engine.submit(prompt, adapter="a"), engine.submit(prompt)
    engine.finish(adapted, base)
    assert peft_tokens(deepseek, adapter, prompt) == adapted.tokens != base.tokens == reference_tokens(deepseek, prompt)

    absorbed = save_adapter(tmp_path / "b", deepseek, target_modules=["kv_b_proj"])
    with pytest.raises(ConfigError, match="kv_b_proj is not supported: latent attention absorbs it"):
        start_engine(deepseek, lora_adapters={"b": absorbed})


@pytest.mark.parametrize("config", [{"decoding_type": "MTP"}, {"decoding_type": "Eagle3", "speculative_model": "."}])
def test_drafts_are_refused(config, deepseek, start_engine):
    with pytest.raises(ConfigError, match=f"{config['decoding_type'].lower()}.* not supported with latent attention"):
        start_engine(deepseek, speculative_config=config)


def test_the_shape_of_a_real_config_is_that_of_transformers_model():
    shape = ModelShape.read(str(FLASH), "auto")
    layer = read_module(FLASH, "auto", torch.device("meta"), "dummy", "eager").model.layers[1]
    attention = sum(weight.numel() for weight in layer.self_attn.parameters() if weight.ndim == 2)

    assert shape.kv_bytes_per_token == 47 * (512 + 64) * 2
    assert shape.products_per_token == 47 * (attention + 4 * 3 * layer.mlp.experts.down_proj[0].numel())


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}], ids=str)
def test_on_a_gpu_it_reads_what_a_cpu_wrote_and_is_preempted(settings, deepseek, start_engine, tmp_path):
    expect, settings = partial(reference_tokens, deepseek), ON_GPU | settings
    check_shared(*(start_engine(deepseek, pool=tmp_path, **each) for each in ({}, settings)), PROMPTS, expect)
    check_preempted(start_engine, deepseek, expect, **settings)


@pytest.mark.gpu
def test_on_a_gpu_half_precision_is_close_to_transformers_in_both_ways(start_engine, tmp_path):
    """The first prompt is too long for a graph, and is expanded. The second follows it in a graph, and is absorbed."""
    model = save_tiny_model(tmp_path, "deepseek_v3", initializer_range=0.1, first_k_dense_replace=2)
    engine = start_engine(model, device="cuda", dtype="float16", max_batch_size=4, max_num_tokens=1100)
    long = random_prompt(2200)
    for prompt, cached in ((long, 0), (long + random_prompt(50, seed=1), len(long))):
        answer = engine.generate(prompt, max_tokens=2, logprobs=1)
        expected = reference_model(model)(torch.tensor([prompt + answer.tokens[:1]])).logits[0, -2:].log_softmax(-1)
        assert answer.cached == CachedTokens(device=cached)
        assert [each.chosen for each in answer.logprobs] == pytest.approx(
            expected[[0, 1], answer.tokens].tolist(), abs=0.03
        )
