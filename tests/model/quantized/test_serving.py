"""Quantized checkpoints against transformers' plain model with the weights that they mean."""

from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from kvrelay.bench.model_shape import ModelShape
from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from tests.support.adapters import save_adapter
from tests.support.drafts import eagle3, save_eagle3_head, save_mtp_model
from tests.support.engines import whole_blocks
from tests.support.models import edited_copy, random_prompt
from tests.support.parity import check_preempted, check_shared, uncached_tokens
from tests.support.quantized import FP8, LAYOUTS, fp8, save_quantized, with_scheme

PROMPTS = [random_prompt(length, seed=length) for length in (1, 40)]
PROMPT = PROMPTS[1]
KEYS = "model.layers.0.self_attn.k_proj"
CASES = [
    *((name, "gpt_oss" if name == "mxfp4" else "llama") for name in LAYOUTS),
    ("fp8-block", "qwen3_moe"),
    ("compressed-channel", "glm4_moe"),
    ("modelopt", "mixtral"),
    ("awq", "mixtral"),
    ("gptq", "qwen3_moe"),
    ("gptq", "qwen2"),
    ("awq", "phi3"),
    ("compressed-int4", "gemma3"),
    ("fp8-static", "mistral3"),
]


def prompt_error(engine, model, prompt):
    """In the logprob of each of the prompt's tokens."""
    expected = (
        model.reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    )
    got = engine.generate(prompt, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    return (torch.tensor([each.chosen for each in got if each]) - expected).abs()


@pytest.mark.parametrize(("name", "model_type"), CASES)
def test_it_equals_the_reference_cold_from_the_pool_and_preempted(name, model_type, start_engine, tmp_path):
    model = save_quantized(tmp_path, name, model_type)
    a, b = (start_engine(model.folder, pool=tmp_path / "pool", max_num_tokens=size) for size in (23, 256))
    check_shared(a, b, PROMPTS, model.tokens)
    assert prompt_error(a, model, random_prompt(20)).median() < 1e-4
    if model_type != "llama":
        check_preempted(start_engine, model.folder, model.tokens)
    assert a.ready.kv_bytes_per_token == ModelShape.read(str(model.folder), "auto").kv_bytes_per_token


@pytest.mark.parametrize(("name", "model_type", "share"), [("fp8-block", "qwen3_moe", 0.3), ("awq", "llama", 0.22)])
def test_the_weights_stay_quantized(name, model_type, share, start_engine, tmp_path):
    model = save_quantized(tmp_path, name, model_type, vocab_size=8)
    assert start_engine(model.folder).ready.weight_bytes < 1.15 * share * start_engine(model.meant).ready.weight_bytes


def test_all_that_shapes_a_quantized_product_is_in_the_key(start_engine, tmp_path):
    model = save_quantized(tmp_path, "modelopt")
    weights = load_file(model.folder / "model.safetensors")
    unscaled = {name: None for name in weights if name.endswith("input_scale")}
    others = [
        edited_copy(model.folder, tmp_path / "a", {f"{KEYS}.input_scale": torch.tensor(0.03)}),
        edited_copy(model.folder, tmp_path / "b", {f"{KEYS}.weight_scale": torch.tensor(0.001)}),
        edited_copy(model.folder, tmp_path / "c", unscaled, quantization_config={"quant_method": "fp8"}),
        model.meant,
    ]
    found = [start_engine(each, pool=tmp_path / "pool").generate(PROMPT).cached for each in (model.folder, *others)]
    assert found == [CachedTokens()] * 5


def test_modelopts_own_file_and_its_scales_for_kv(start_engine, tmp_path):
    model = save_quantized(tmp_path, "modelopt")
    files = {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}}
    scales = {f"{KEYS}.k_scale": torch.tensor(0.1), "model.layers.0.self_attn.v_proj.v_scale": torch.tensor(0.1)}
    folder = edited_copy(model.folder, tmp_path / "old", scales, files, quantization_config=None)
    assert start_engine(folder, kv_cache_dtype="float32").generate(PROMPT).tokens == model.tokens(PROMPT)
    rounding = start_engine(folder).engine._executor.memory.spec.rounding
    assert [scale for pair in rounding.scales for scale in pair] == pytest.approx([0.1, 0.1, 4, 1])


def test_gpt_oss_as_published_names_no_dtype_and_equals_transformers_own_reading(start_engine, tmp_path):
    folder = edited_copy(save_quantized(tmp_path, "mxfp4", "gpt_oss").folder, tmp_path / "published", dtype=None)
    assert start_engine(folder).ready.dtype == ModelShape.read(str(folder), "auto").dtype == "bfloat16"
    widened = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32
    ).float()
    expected = uncached_tokens(widened, PROMPT, 8)
    assert start_engine(folder, dtype="float32").generate(PROMPT).tokens == expected


def test_a_matrix_that_the_quantizer_left_out_stays_plain(start_engine, tmp_path):
    model = save_quantized(tmp_path, "awq")
    plain = {f"{KEYS}.weight": load_file(model.meant / "model.safetensors")[f"{KEYS}.weight"]}
    gone = {f"{KEYS}.{part}": None for part in ("qweight", "qzeros", "scales")}
    folder = edited_copy(model.folder, tmp_path / "mixed", plain | gone)
    assert start_engine(folder).generate(PROMPT).tokens == model.tokens(PROMPT)


def test_adapters_equal_peft(start_engine, tmp_path):
    model = save_quantized(tmp_path, "gptq-reordered")
    adapter, base = save_adapter(tmp_path / "adapter", model.meant), model.tokens(PROMPT)
    expected = uncached_tokens(PeftModel.from_pretrained(model.reference, adapter), PROMPT, 8)
    engine = start_engine(model.folder, lora_adapters={"x": adapter})
    answers = [engine.submit(PROMPT, adapter=name) for name in ("x", None)]
    engine.finish(*answers)
    assert [answer.tokens for answer in answers] == [expected, base] and expected != base


def test_with_an_eagle3_head_it_equals_the_reference(start_engine, tmp_path):
    model = save_quantized(tmp_path, "awq")
    head = save_eagle3_head(tmp_path / "head", model.meant, [PROMPT], epochs=1)
    answer = start_engine(model.folder, speculative_config=eagle3(head)).generate(PROMPT)
    assert answer.tokens == model.tokens(PROMPT) and any(answer.drafts)


def test_an_mtp_layer_must_be_plain(start_engine, tmp_path):
    plain, mtp = save_mtp_model(tmp_path / "mtp", [PROMPT], epochs=1), {"decoding_type": "MTP"}
    parts, _ = fp8(load_file(plain / "model.safetensors")[f"{KEYS}.weight"], "channel")
    own, mtps = ({f"model.layers.{n}.self_attn.k_proj.{name}": parts[name] for name in parts} for n in (0, 2))
    model = edited_copy(plain, tmp_path / "model", own, quantization_config={"quant_method": "fp8"})
    both = edited_copy(model, tmp_path / "both", mtps)

    answer = start_engine(model, speculative_config=mtp).generate(PROMPT)
    assert answer.tokens == start_engine(both).generate(PROMPT).tokens and any(answer.drafts)
    with pytest.raises(ConfigError, match=r"unsupported variant, such as .*weight_scale"):
        start_engine(both, speculative_config=mtp)


@pytest.mark.parametrize(
    ("name", "model_type"), [*CASES[:3], ("awq", "mixtral"), ("gptq", "phi3"), ("mxfp4", "gpt_oss")]
)
def test_random_weights_are_quantized_too(name, model_type, tiny_model, start_engine, tmp_path):
    folder = with_scheme(tiny_model(model_type), tmp_path / "model", LAYOUTS[name].config)
    start = partial(start_engine, load_format="dummy", pool=tmp_path / "pool", dtype="bfloat16")
    a, b, plain = start(folder), start(folder), start(tiny_model(model_type))
    cold, hit, other = (engine.generate(PROMPT, max_tokens=1, logprobs=1) for engine in (a, b, plain))

    assert (hit.cached, other.cached) == (CachedTokens(pool=whole_blocks(PROMPT)), CachedTokens())
    assert hit.logprobs[0].chosen == pytest.approx(cold.logprobs[0].chosen, abs=0.2)
    assert a.ready.weight_bytes < plain.ready.weight_bytes


@pytest.mark.parametrize(
    ("name", "tensors", "words"),
    [
        ("modelopt", {f"{KEYS}.weight_scale": None}, "lacks .*k_proj.weight_scale"),
        ("modelopt", {f"{KEYS}.input_scale": torch.tensor(0.0)}, "input_scale is 0"),
        ("modelopt", {f"{KEYS}.pre_quant_scale": torch.ones(64)}, "does not use, such as .*pre_quant_scale"),
        ("modelopt", {f"{KEYS}.weight": torch.ones(32, 64, dtype=torch.int8)}, "k_proj.weight is torch.int8"),
        ("modelopt", {"lm_head.weight": torch.ones(512, 64).to(FP8)}, "lm_head.weight is quantized"),
        (
            "fp8-block",
            {f"{KEYS}.weight_scale_inv": torch.ones(2, 2)},
            r"\[2, 2\], and the config means floats \[1, 2\]",
        ),
        ("gptq", {f"{KEYS}.g_idx": torch.zeros(64, dtype=torch.int32)}, "groups in .*g_idx"),
        ("gptq", {f"{KEYS}.bias": torch.ones(32)}, "does not use, such as .*k_proj.bias"),
    ],
)
def test_tensors_that_do_not_fit_the_scheme_are_refused(name, tensors, words, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=words):
        start_engine(edited_copy(save_quantized(tmp_path, name).folder, tmp_path / "edited", tensors))


def test_plain_weights_under_a_quantized_config_are_refused(llama, start_engine, tmp_path):
    with pytest.raises(ConfigError, match="none of its matrices is stored so"):
        start_engine(edited_copy(llama, tmp_path, quantization_config=LAYOUTS["awq"].config))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "model_type"), [("fp8-block", "qwen3_moe"), ("gptq-reordered", "llama"), ("awq", "qwen2"), CASES[11]]
)
def test_on_a_gpu_it_equals_the_reference_and_a_cpu_reads_its_pages(name, model_type, start_engine, tmp_path):
    model = save_quantized(tmp_path, name, model_type)
    engine = start_engine(model.folder, pool=tmp_path / "pool", device="cuda", max_batch_size=4, max_num_tokens=32)
    if LAYOUTS[name].inputs:  # a sum that differs in its last bit can round an input the other way
        assert prompt_error(engine, model, PROMPT).median() < 0.2
    else:
        check_shared(engine, start_engine(model.folder, pool=tmp_path / "pool"), PROMPTS, model.tokens)
