"""Models with recurrent state against transformers, token for token, wherever their state has been."""

from itertools import product

import pytest
import torch

from kvrelay.bench.model_shape import ModelShape
from kvrelay.checkpoint import architectures
from kvrelay.checkpoint.families import WRAPPERS
from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.errors import ConfigError
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.capture import NOT_IN_A_GRAPH, calls_of_a_decode
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import HYBRIDS, edited_copy, random_prompt, reference_model, reference_tokens
from tests.support.quantized import save_quantized

SERVED = [*architectures.HYBRIDS, *(name for name, wrapper in WRAPPERS.items() if wrapper.decoders[0] in HYBRIDS)]
ONE_OF_A_KIND = ["qwen3_5_text", "lfm2", "granitemoehybrid"]
PROMPTS = [random_prompt(length, seed=length) for length in (1, 30, 197)]
HITS = [CachedTokens(), CachedTokens(pool=16), CachedTokens(pool=176)]
"""The last few tokens of a prompt may be a chat template's, so 197 has its snapshot a block before 192."""


@pytest.fixture
def qwen(tiny_model):
    return tiny_model("qwen3_5_text")


def tokens_of(answers):
    return [answer.tokens for answer in answers]


def check_preempted(start_engine, model, **settings):
    """Each of two requests has room for its prompt, and not for its reply."""
    shape = ModelShape.read(str(model), "auto")
    state_tokens = shape.state_bytes // shape.kv_bytes_per_token + BLOCK
    engine = start_engine(
        model, cache={"max_tokens": 2 * state_tokens + 5 * BLOCK, **settings.pop("cache", {})}, **settings
    )
    prompts = [random_prompt(28, seed) for seed in range(2)]
    answers = engine.generate_all(prompts, max_tokens=state_tokens + 3 * BLOCK)
    for prompt, reply in zip(prompts, tokens_of(answers), strict=True):
        logits = reference_model(model)(torch.tensor([prompt + reply[:-1]]), use_cache=False).logits
        assert reply == logits[0, len(prompt) - 1 :].argmax(-1).tolist()
    assert engine.metric("preemptions_total")


@pytest.mark.parametrize("model_type", SERVED)
def test_a_batch_equals_transformers_cold_from_the_pool_and_preempted(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    cold = start_engine(model, pool=tmp_path, max_num_tokens=37).generate_all(PROMPTS, max_tokens=20)
    hits = start_engine(model, pool=tmp_path, overlap=True).generate_all(PROMPTS, max_tokens=20)

    assert tokens_of(cold) == tokens_of(hits) == [reference_tokens(model, prompt, 20) for prompt in PROMPTS]
    assert [answer.cached for answer in cold] == [CachedTokens()] * 3
    assert [answer.cached for answer in hits] == HITS
    check_preempted(start_engine, model)


def test_preemption_into_a_tier(qwen, start_engine):
    check_preempted(start_engine, qwen, cache={"host_cache_size": "16MiB"}, overlap=True)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_moe_text", *ONE_OF_A_KIND])
def test_two_ranks_and_one_read_each_others_snapshots(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    one, two = (start_engine(model, pool=tmp_path, tensor_parallel_size=size) for size in (1, 2))
    expected = [reference_tokens(model, prompt) for prompt in PROMPTS]
    for salt, writer, reader in (("a", one, two), ("b", two, one)):
        cold, hits = (engine.generate_all(PROMPTS, cache_salt=salt) for engine in (writer, reader))
        assert tokens_of(cold) == tokens_of(hits) == expected
        assert [answer.cached for answer in hits] == HITS


@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_second_turn_on_another_server_recomputes_at_most_two_blocks(keeps_reply, qwen, start_engine, pool):
    """A template that drops the reply's thought also drops the tokens that opened it."""
    first, second = (start_engine(qwen, **pool) for _ in range(2))
    for length, reply in product((96, 98, 105), (3, 22, 60)):
        prompt = random_prompt(length, seed=length + 1000 * reply)
        answer = first.generate(prompt, max_tokens=reply)
        history = prompt + answer.tokens if keeps_reply else prompt[:-4]
        turn = second.generate(follow_up := history + random_prompt(20), max_tokens=4)
        assert turn.tokens == reference_tokens(qwen, follow_up, 4)
        assert len(history) - 2 * BLOCK <= turn.cached.pool <= len(history)


@pytest.mark.parametrize("has_pool", [True, False])
def test_a_shared_document_is_a_hit_from_its_third_use(has_pool, qwen, start_engine, tmp_path):
    engines = [start_engine(qwen, pool=tmp_path) for _ in range(3)] if has_pool else [start_engine(qwen)] * 3
    prompts = [random_prompt(300) + random_prompt(50, seed) for seed in (1, 2, 3)]
    answers = [engine.generate(prompt) for engine, prompt in zip(engines, prompts, strict=True)]

    assert tokens_of(answers) == [reference_tokens(qwen, prompt) for prompt in prompts]
    assert [answer.cached.total for answer in answers] == [0, 0, 288]


def test_requests_that_arrive_together_compute_their_document_once(qwen, start_engine):
    prompts = [random_prompt(300) + random_prompt(50, seed) for seed in (1, 2, 3)]
    answers = start_engine(qwen, max_num_tokens=200).generate_all(prompts)

    assert tokens_of(answers) == [reference_tokens(qwen, prompt) for prompt in prompts]
    assert [answer.cached.total for answer in answers] == [0, 288, 288]


def test_a_long_prompt_has_sparse_snapshots(qwen, start_engine):
    engine, document = start_engine(qwen, max_num_tokens=250), random_prompt(1500)
    engine.generate(document)
    answer = engine.generate(prompt := document[:1400] + random_prompt(9, seed=1))
    assert (answer.tokens, answer.cached) == (reference_tokens(qwen, prompt), CachedTokens(device=1200))


def test_a_local_head_is_continued_with_the_state_of_the_pooled_tail(qwen, start_engine, tmp_path):
    (here, there), prompt = (start_engine(qwen, pool=tmp_path) for _ in range(2)), random_prompt(207)
    here.generate(prompt[:79])
    there.generate(prompt)
    answer = here.generate(prompt)
    assert (answer.tokens, answer.cached) == (reference_tokens(qwen, prompt), CachedTokens(device=64, pool=128))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float32_state_passes_the_check_of_pages_in_half_precision(dtype, device, qwen, start_engine, tmp_path):
    a, b = (start_engine(qwen, pool=tmp_path, dtype=dtype, device=device, max_batch_size=2) for _ in range(2))
    _, local, remote = (engine.generate(random_prompt(110), logprobs=1) for engine in (a, a, b))
    assert (local.cached, remote.cached) == (CachedTokens(device=96), CachedTokens(pool=96))
    assert remote.logprobs == local.logprobs


@pytest.mark.mooncake
def test_state_is_handed_off(qwen, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    context, generation = (start_engine(qwen, cache_transceiver_config={}) for _ in range(2))
    for prompt in (random_prompt(length, seed=length) for length in (1, BLOCK, BLOCK + 1, 6 * BLOCK, 197)):
        before = generation.metric("prompt_tokens_computed_total")
        context.finish(prefill := context.submit(prompt, hands_off=True))
        assert generation.generate(prompt, ticket=prefill.ticket).tokens == reference_tokens(qwen, prompt)
        assert generation.metric("prompt_tokens_computed_total") - before == len(prompt) - whole_blocks(prompt)


@pytest.mark.parametrize("model_type", ONE_OF_A_KIND)
def test_the_config_alone_gives_the_sizes_of_kv_and_state(model_type, tiny_model, start_engine):
    model = tiny_model(model_type)
    spec, shape = start_engine(model).engine._executor.memory.spec, ModelShape.read(str(model), "auto")
    assert shape.kv_bytes_per_token * BLOCK == len(spec.attention_groups) * spec.kv_bytes
    assert 0 <= len(spec.state_groups) * spec.kv_bytes - shape.state_bytes < spec.kv_bytes


def test_a_prompt_may_be_as_long_as_the_cache_is_said_to_be(qwen, start_engine):
    engine, prompt = start_engine(qwen, cache={"max_tokens": 20 * BLOCK}), random_prompt(20 * BLOCK - 8)
    assert engine.ready.cache_tokens == 20 * BLOCK
    assert engine.generate(prompt).tokens == reference_tokens(qwen, prompt)


@pytest.mark.parametrize("model_type", ["lfm2", "granitemoehybrid"])
def test_two_families_take_only_plain_weights(model_type, tiny_model, start_engine, tmp_path):
    for name, value in {"quantization": "fp8", "lora_root": tmp_path}.items():
        with pytest.raises(ConfigError, match=f"{name} is not supported with {model_type}"):
            start_engine(tiny_model(model_type), **{name: value})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "model_type"), [("fp8-block", "qwen3_5_moe_text"), ("awq", "qwen3_5"), ("gptq", "qwen3_next")]
)
def test_a_quantized_delta_net_equals_the_weights_that_it_means(name, model_type, device, start_engine, tmp_path):
    model = save_quantized(tmp_path, name, model_type)
    a, b = (
        start_engine(model.folder, pool=tmp_path / "pool", device=each, max_batch_size=2) for each in (device, "cpu")
    )
    prompt = random_prompt(3 * BLOCK - 1)

    cold, hit = a.generate(prompt), b.generate(prompt)

    assert a.ready.weight_bytes < 0.7 * start_engine(model.meant).ready.weight_bytes
    assert cold.tokens == hit.tokens == model.tokens(prompt)
    assert hit.cached == CachedTokens(pool=2 * BLOCK)


def test_quantized_and_adapted_on_two_ranks_it_equals_peft_and_shares_by_adapter(start_engine, tmp_path):
    model, prompt = save_quantized(tmp_path, "awq", "qwen3_5_text"), random_prompt(3 * BLOCK - 1)
    settings = {"pool": tmp_path / "pool", "lora_adapters": {"x": save_adapter(tmp_path / "x", model.meant)}}
    two, one = (start_engine(model.folder, tensor_parallel_size=size, **settings) for size in (2, 1))

    answers = [two.generate(prompt, adapter="x"), one.generate(prompt), one.generate(prompt, adapter="x")]

    adapted, base = (peft_tokens(model.meant, each, prompt) for each in (tmp_path / "x", None))
    assert tokens_of(answers) == [adapted, base, adapted] and adapted != base
    assert [answer.cached.pool for answer in answers] == [0, 0, 2 * BLOCK]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_text"])
def test_adapters_in_one_batch_equal_peft(model_type, device, tiny_model, start_engine, tmp_path):
    model, prompt = tiny_model(model_type), random_prompt(40)
    adapter = save_adapter(tmp_path, model)
    engine = start_engine(model, lora_adapters={"x": adapter}, device=device, max_batch_size=2)
    answers = [engine.submit(prompt, adapter=name) for name in ("x", None)]
    engine.finish(*answers)
    assert tokens_of(answers) == [peft_tokens(model, each, prompt) for each in (adapter, None)]


def test_fp8_at_load_leaves_the_small_gates_plain(tiny_model, start_engine):
    layer = start_engine(tiny_model("qwen3_5_moe_text"), quantization="fp8").engine._executor.model.module.model.layers[
        0
    ]
    linears = {
        name.rpartition(".")[2]: each for name, each in layer.named_modules() if isinstance(each, torch.nn.Linear)
    }
    assert {name for name, each in linears.items() if each.weight.numel()} == {
        "in_proj_a",
        "in_proj_b",
        "shared_expert_gate",
    }


def test_what_does_not_work_with_state_is_refused_by_name(qwen, start_engine, tmp_path):
    refused = {
        "speculative_config": {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 1}},
        "connector_module": {
            "kv_connector_config": {
                "connector_module": "any",
                "connector_scheduler_class": "A",
                "connector_worker_class": "B",
            }
        },
    }
    for name, settings in refused.items():
        with pytest.raises(ConfigError, match=f"{name} is not supported with qwen3_5_text"):
            start_engine(qwen, **settings)
    with pytest.raises(ConfigError, match="no attention layer"):
        start_engine(edited_copy(qwen, tmp_path, layer_types=["linear_attention"] * 4))
    with pytest.raises(ConfigError, match="output_gate_type 'sigmoid'"):
        start_engine(edited_copy(qwen, tmp_path, output_gate_type="sigmoid"))
    with pytest.raises(ConfigError, match=r"use one of 1, 2$"):  # and not attention DP, which is refused too
        start_engine(qwen, tensor_parallel_size=4)


@pytest.mark.gpu
@pytest.mark.parametrize("is_eager", [True, False])
@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_moe_text", *ONE_OF_A_KIND])
def test_a_gpu_equals_transformers_and_shares_snapshots_with_a_cpu(
    model_type, is_eager, tiny_model, start_engine, tmp_path
):
    model = tiny_model(model_type)
    gpu = start_engine(
        model, pool=tmp_path, device="cuda", enforce_eager=is_eager, max_batch_size=4, max_num_tokens=256
    )
    cpu, expected = start_engine(model, pool=tmp_path), [reference_tokens(model, prompt, 20) for prompt in PROMPTS]
    for salt, writer, reader in (("a", gpu, cpu), ("b", cpu, gpu)):
        cold, hits = (engine.generate_all(PROMPTS, max_tokens=20, cache_salt=salt) for engine in (writer, reader))
        assert tokens_of(cold) == tokens_of(hits) == expected
        assert [answer.cached for answer in hits] == HITS


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5_moe_text", *ONE_OF_A_KIND])
def test_a_decode_neither_reads_nor_uploads_a_value_so_a_graph_can_replay_it(
    model_type, tiny_model, start_engine, monkeypatch
):
    called = calls_of_a_decode(start_engine(tiny_model(model_type)), monkeypatch)
    assert "index_put_" in called
    assert not called & NOT_IN_A_GRAPH
