"""KV in FP8, against transformers with a cache that rounds its keys and values."""

from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from kvrelay.bench.model_shape import ModelShape
from kvrelay.core.layout import CacheSpec, KvScales, LayerGroup
from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from kvrelay.errors import ConfigError
from kvrelay.kernels.finite import vet_page
from kvrelay.model.fingerprint import with_fp8_kv
from tests.pool.test_other_connectors import connector
from tests.support.drafts import eagle3, save_eagle3_head, save_mtp_model
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import WINDOW, edited_copy, random_prompt, reference_model, reference_tokens
from tests.support.overflow import HOT, clean_prompt, save_overflowing_model
from tests.support.parity import check_preempted, check_shared

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

TIE = 0.05
FP8 = {"kv_cache_dtype": "fp8"}
UNCALIBRATED = ((4.0, 1.0),) * 8
CALIBRATED = ((0.0078125, 0.0234375), (0.046875, 0.005859375))
"""For keys and values, by layer. The smallest clip, so a scale that is misapplied or left out changes the answer."""
PROMPT = random_prompt(3 * BLOCK + 2)
PAST_A_SNAPSHOT = random_prompt(3 * BLOCK + 12)
PROMPTS = [random_prompt(length, seed=length) for length in (1, 30, WINDOW + 20)]

SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False, "symmetric": True}
COMPRESSED = {"quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": SCHEME}}
MODELOPT = {"files": {"hf_quant_config.json": {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}}}


class RoundingCache(DynamicCache):
    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, layer, *others, **options):
        rounded = [
            (part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for part, scale in zip((keys, values), self.scales[layer], strict=True)
        ]
        return super().update(*rounded, layer, *others, **options)


@dataclass
class Rounded:
    """Equals the replies in which every token is the reference's first choice, or ties with it.

    A last bit of float32 can round a number to the other side, so now and then logits differ by more than a last bit.
    """

    folder: Path
    prompt: list
    count: int = 8
    scales: tuple = UNCALIBRATED

    @torch.no_grad()
    def __eq__(self, reply):
        model = reference_model(self.folder)
        cache = RoundingCache(model.config, self.scales)
        logits = model(torch.tensor([self.prompt + reply[:-1]]), past_key_values=cache).logits[0, -len(reply) :]
        behind = logits.amax(-1) - logits[range(len(reply)), reply]
        return len(reply) == self.count and behind.max().item() < TIE


def calibrated(source, folder, scales=CALIBRATED, names=("k_scale", "v_scale"), declared=COMPRESSED):
    tensors = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer, pair in enumerate(scales)
        for name, scale in zip(names, pair, strict=True)
    }
    return edited_copy(source, folder, tensors, **declared)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt_oss", "gemma4_text"])
def test_it_equals_transformers_cold_from_the_pool_and_preempted(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    writer = start_engine(model, pool=tmp_path, max_num_tokens=37, **FP8)
    reader, expect = start_engine(model, pool=tmp_path, overlap=True, **FP8), partial(Rounded, model)

    check_shared(writer, reader, PROMPTS, expect)
    check_preempted(start_engine, model, expect, **FP8)
    assert [expect(each, 12) for each in PROMPTS] != [reference_tokens(model, each, 12) for each in PROMPTS]
    assert writer.ready.kv_bytes_per_token == ModelShape.read(str(model), "auto", "fp8").kv_bytes_per_token
    assert writer.ready.kv_bytes_per_token * 4 == ModelShape.read(str(model), "auto").kv_bytes_per_token


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_hybrid_rounds_its_kv_and_not_its_state(model_type, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    writer, reader = (start_engine(model, cache={"max_tokens": 1 << 15}, pool=tmp_path, **FP8) for _ in range(2))
    check_shared(writer, reader, [PAST_A_SNAPSHOT], partial(Rounded, model))
    assert (writer.ready.kv_cache_dtype, reader.metric("pool_pages_rejected_total")) == ("fp8", 0)


@pytest.mark.parametrize(
    ("declared", "names"), [(COMPRESSED, ("k_scale", "v_scale")), (MODELOPT, ("k_proj.k_scale", "v_proj.v_scale"))]
)
def test_a_checkpoint_turns_it_on_with_its_own_scales(declared, names, llama, start_engine, tmp_path):
    model = calibrated(llama, tmp_path / "model", names=names, declared=declared)
    writer, reader = (start_engine(model, pool=tmp_path / "pool") for _ in range(2))

    check_shared(writer, reader, PROMPTS, partial(Rounded, llama, scales=CALIBRATED))
    assert writer.answers[2].tokens != Rounded(llama, PROMPTS[2], 12)
    assert writer.ready.kv_bytes_per_token == ModelShape.read(str(model), "auto").kv_bytes_per_token
    assert start_engine(model, kv_cache_dtype="float32").generate(PROMPT).tokens == reference_tokens(llama, PROMPT)


def test_of_a_scale_for_each_head_the_largest_is_used(llama, start_engine, tmp_path):
    model = calibrated(llama, tmp_path, [[[scale / 3, scale] for scale in pair] for pair in CALIBRATED])
    assert start_engine(model).generate(PROMPT).tokens == Rounded(llama, PROMPT, scales=CALIBRATED)


def test_a_checkpoint_with_scales_that_declares_no_fp8_keeps_the_models_dtype(llama, start_engine, tmp_path):
    other = {"quantization_config": COMPRESSED["quantization_config"] | {"kv_cache_scheme": SCHEME | {"type": "int"}}}
    for number, declared in enumerate(({}, other)):
        engine = start_engine(calibrated(llama, tmp_path / str(number), declared=declared))
        assert engine.generate(PROMPT).tokens == reference_tokens(llama, PROMPT)


@pytest.mark.parametrize("store", ["folder", "connector"])
def test_other_scales_and_other_dtypes_share_nothing(store, llama, start_engine, tmp_path):
    (tmp_path / "pool").mkdir(0o700)
    pool = {"pool": tmp_path / "pool"} if store == "folder" else connector(tmp_path / "pool")
    first = calibrated(llama, tmp_path / "a")
    second = calibrated(llama, tmp_path / "b", (CALIBRATED[0], (CALIBRATED[1][0], 0.5)))
    unlike = [(llama, {}), (llama, FP8), (llama, FP8 | {"dtype": "bfloat16"}), (first, {}), (second, {})]
    alike = [(first, FP8), (first, {"kv_cache_dtype": "float32"})]

    found = [start_engine(model, **pool, **own).generate(PROMPT).cached.total for model, own in unlike + alike]
    assert found == [0] * 5 + [whole_blocks(PROMPT)] * 2


def test_two_ranks_share_pages_with_one(llama, start_engine, tmp_path):
    model, expect = calibrated(llama, tmp_path / "model"), partial(Rounded, llama, scales=CALIBRATED)
    one, two = (start_engine(model, pool=tmp_path / "pool", tensor_parallel_size=size) for size in (1, 2))
    check_shared(two, one, [PROMPT], expect)
    check_shared(one, two, PROMPTS, expect)


def test_a_hit_may_come_from_a_tier_or_end_within_a_block(llama, start_engine, tmp_path):
    engine = start_engine(llama, cache={"max_tokens": 4 * BLOCK, "host_cache_size": "1MiB"}, **FP8)
    for prompt in (PROMPT, PROMPT[::-1]):
        engine.generate(prompt)
    answer = engine.generate(PROMPT)
    assert (answer.tokens, answer.cached) == (Rounded(llama, PROMPT), CachedTokens(host=3 * BLOCK))

    engine, branch = start_engine(llama, **FP8), [*PROMPT[: BLOCK + 5], 7, 8]
    engine.generate(PROMPT)
    answer = engine.generate(branch)
    assert (answer.tokens, answer.cached) == (Rounded(llama, branch), CachedTokens(device=BLOCK + 5))


@pytest.mark.mooncake
def test_a_hand_off_needs_the_same_scales(llama, start_engine, tmp_path, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    start = partial(start_engine, cache_transceiver_config={"kv_transfer_timeout_ms": 60000}, **FP8)
    context, other = start(llama), calibrated(llama, tmp_path)
    for model, scales, pages in ((llama, UNCALIBRATED, 3), (other, CALIBRATED, 0)):
        generation, begun = start(model), context.submit(PROMPT, hands_off=True)
        context.finish(begun)
        assert generation.generate(PROMPT, ticket=begun.ticket).tokens == Rounded(llama, PROMPT, scales=scales)
        assert generation.metric("handoff_pages_received_total") == pages


@pytest.mark.slow
def test_drafts_change_no_token_and_hit_as_they_ran_cold(llama, start_engine, tmp_path):
    model, head = calibrated(llama, tmp_path / "model"), save_eagle3_head(tmp_path / "head", llama)
    engines = [start_engine(model, pool=tmp_path / "pool", speculative_config=eagle3(head)) for _ in range(2)]
    check_shared(*engines, [PROMPT], partial(Rounded, llama, scales=CALIBRATED))
    assert engines[0].answers[0].drafts == engines[1].answers[0].drafts != []


@pytest.mark.slow
def test_an_mtp_layer_may_come_with_scales(start_engine, tmp_path):
    source = save_mtp_model(tmp_path / "plain")
    model = calibrated(source, tmp_path / "model", (*CALIBRATED, (0.5, 0.5)))
    answer = start_engine(model, speculative_config={"decoding_type": "MTP"}).generate(PROMPT)
    assert answer.tokens == Rounded(source, PROMPT, scales=CALIBRATED) and answer.drafts


def test_a_loaded_page_is_refused_for_exactly_the_bytes_that_are_nan(either_path):
    spec, verdicts = CacheSpec((LayerGroup((0,)),), 4, 1, 16, "float8_e4m3fn"), []
    for byte in range(256):
        page = np.full(spec.page_bytes, 0xFE, np.uint8)
        page[byte % spec.kv_bytes] = byte
        verdicts.append(vet_page(spec, page, 0))
    assert verdicts == torch.arange(256).byte().view(torch.float8_e4m3fn).float().isfinite().tolist()


def test_the_fingerprint_is_as_the_format_says():
    fields = b"\x05model\x02\0\0\0\0\0\0\0ab\x08kv_dtype\x0d\0\0\0\0\0\0\0float8_e4m3fn"
    scales = b"\x06scales\x08\0\0\0\0\0\0\0" + bytes.fromhex("00008040 0000803f")
    assert with_fp8_kv("ab", [KvScales(4, 1)]) == sha256(fields + scales).hexdigest()


@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
def test_what_is_not_finite_still_ends_its_request(part, llama, start_engine, tmp_path):
    engine = start_engine(save_overflowing_model(tmp_path, llama, part), **FP8)
    overflowing, beside = engine.generate_all([[*clean_prompt(20), HOT, 9], clean_prompt(20, seed=1)])
    assert "overflowed float16 at token 20 " in overflowing.failure.message
    assert len(beside.tokens) == 8


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("k_scale", 0.0, "k_scale is 0.0, which cannot be a scale"),
        ("v_scale", torch.nan, "v_scale is nan, which cannot be a scale"),
        ("k_zero_point", 1.0, "zero points is not supported"),
    ],
)
def test_a_scale_that_cannot_be_right_is_refused(name, value, words, llama, start_engine, tmp_path):
    model = edited_copy(llama, tmp_path, {f"model.layers.1.self_attn.{name}": torch.tensor(value)}, **COMPRESSED)
    with pytest.raises(ConfigError, match=words):
        start_engine(model)


def test_keys_beyond_448_are_not_clipped(llama, start_engine, tmp_path):
    attention = reference_model(llama).model.layers[0].self_attn
    weights = {"q_proj": attention.q_proj.weight / 256, "k_proj": attention.k_proj.weight * 256}
    model = edited_copy(llama, tmp_path, {f"model.layers.0.self_attn.{n}.weight": w for n, w in weights.items()})
    tokens = start_engine(model, **FP8).generate(PROMPT).tokens
    assert Rounded(model, PROMPT) == tokens != Rounded(model, PROMPT, scales=((1, 1),) * 2)


def test_a_large_bias_of_keys_is_warned_of(tiny_model, start_engine, tmp_path, caplog):
    bias = {"model.layers.1.self_attn.k_proj.bias": torch.linspace(-200, 1, 32)}
    model = edited_copy(tiny_model("qwen2"), tmp_path, bias)
    start_engine(tiny_model("qwen2"), **FP8)
    start_engine(model)
    assert "biases" not in caplog.text
    start_engine(model, **FP8)
    assert "biases of up to 200" in caplog.text


def test_a_third_dtype_is_refused(llama, start_engine):
    with pytest.raises(ConfigError, match="dtype is bfloat16, but the model's is float32"):
        start_engine(llama, kv_cache_dtype="bfloat16")


def test_latent_attention_refuses_the_setting_and_passes_over_a_declaration(tiny_model, start_engine, tmp_path):
    model = calibrated(tiny_model("deepseek_v3"), tmp_path)
    with pytest.raises(ConfigError, match="fp8 is not supported with latent attention"):
        start_engine(model, **FP8)
    assert start_engine(model).generate(PROMPT).tokens == reference_tokens(tiny_model("deepseek_v3"), PROMPT)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_gpu_equals_transformers_and_shares_pages_with_a_cpu(model_type, tiny_model, start_engine, tmp_path):
    source, scales = tiny_model(model_type), CALIBRATED if model_type == "llama" else UNCALIBRATED
    model = calibrated(source, tmp_path / "model") if model_type == "llama" else source
    start = partial(start_engine, model, cache={"max_tokens": 1 << 15}, pool=tmp_path / "pool", **FP8)
    gpu, cpu = start(device="cuda", max_batch_size=4, max_num_tokens=64), start()
    check_shared(gpu, cpu, [PAST_A_SNAPSHOT], partial(Rounded, source, scales=scales))
    check_shared(cpu, gpu, [PAST_A_SNAPSHOT[::-1]], partial(Rounded, source, scales=scales))
