"""A checkpoint is served as its authors meant, or refused by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvrelay.checkpoint.files import resolve_model
from kvrelay.errors import ConfigError
from tests.support.adapters import save_adapter
from tests.support.models import VOCAB, edited_copy, random_prompt, reference_tokens, save_tiny_model

PROMPT = random_prompt(40)
ATTENTION = "model.layers.0.self_attn"
SCALES = {f"{ATTENTION}.q_proj.weight_scale": torch.tensor(2.0)}
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize("has_peft", [True, False])
@pytest.mark.parametrize("tensors", [{}, {"model.layers.1.mlp.up_proj.weight": None}], ids=["whole", "lacking"])
def test_an_adapter_in_the_models_folder_is_refused(has_peft, tensors, llama, start_engine, tmp_path, monkeypatch):
    model = edited_copy(llama, tmp_path / "model", tensors)
    shutil.copytree(save_adapter(tmp_path / "adapter", llama), model, dirs_exist_ok=True)
    for module in ("integrations.peft", "models.auto.auto_factory"):
        monkeypatch.setattr(f"transformers.{module}.is_peft_available", lambda: has_peft)
    with pytest.raises(ConfigError, match=r"holds a PEFT adapter.*lora_adapters"):
        start_engine(model)


def test_an_adapter_given_as_the_model_gets_the_same_advice(llama, tmp_path):
    with pytest.raises(ConfigError, match=r"holds a PEFT adapter.*lora_adapters"):
        resolve_model(str(save_adapter(tmp_path, llama)))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": None}}),
        ("quantize_config.json", {"bits": 8}),
        ("quant_config.json", {"w_bit": 3}),
        ("quantization_config.json", {"quant_method": "auto-round"}),
        ("quant_model_description.json", {"model_quant_type": "W8A8"}),
        ("quanto_qmap.json", {"lm_head": {"weights": "qint8"}}),
    ],
)
def test_an_unsupported_quantization_beside_the_config_is_refused(name, values, llama, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=rf"quantization \({name}\).* not supported"):
        start_engine(edited_copy(llama, tmp_path, SCALES, files={name: values}))


def test_an_export_that_declares_no_quantization_loads(llama, start_engine, tmp_path):
    files = {"hf_quant_config.json": {"quantization": {"quant_algo": None, "kv_cache_quant_algo": None}}}
    model = edited_copy(llama, tmp_path, files=files)
    assert start_engine(model).generate(PROMPT).tokens == reference_tokens(llama, PROMPT)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "llama4_text", "architectures": ["Llama4ForCausalLM"]}, "Llama4ForCausalLM"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "deepseek_v32.*attention is sparse"),
        ({"model_type": "nemotron_h", "mamba_head_dim": 64}, "nemotron_h.*recurrent state"),
        ({"model_type": "gemma3n"}, "gemma3n"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "not 'mistral4'"),
        ({"model_type": "mistral3", "text_config": {"layer_types": [FULL, SLIDING]}}, "layer_types"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"layer_types": [FULL, "chunked_attention"]}, "layer type chunked_attention"),
        ({"layer_types": [FULL, SLIDING], "sliding_window": 8}, "every layer of this llama model has full_attention"),
        ({"model_type": "mixtral", "layer_types": [FULL, SLIDING], "sliding_window": 8}, "has sliding_attention"),
        ({"sliding_window": 8}, "sliding_window is not supported in llama"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantization \(quantization_config.*hqq"),
        ({"compression_config": {"format": "int-quantized"}}, r"quantization \(compression_config"),
        ({"quantization": {"bits": 4}}, r"quantization \(quantization\)"),
        ({"transformers_weights": "adapter_model.bin"}, "only safetensors"),
        ({"rope_scaling": "yarn"}, "config.json is malformed"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_config_that_could_give_wrong_logits_is_refused(changes, words, llama, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=words):
        start_engine(edited_copy(llama, tmp_path, **changes), load_format="dummy")


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (SCALES, {}, "does not use, such as .*weight_scale"),
        ({f"{ATTENTION}.q_proj.bias": torch.ones(64)}, {}, "does not use, such as .*q_proj.bias"),
        ({f"{ATTENTION}.k_norm.weight": torch.ones(16)}, {}, "does not use, such as .*k_norm"),
        ({f"{ATTENTION}.q_proj.lora_A.weight": torch.ones(4, 64)}, {}, "does not use, such as .*lora_A"),
        ({}, {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, "9 tensors .* such as model.layers.1"),
        ({}, {"num_hidden_layers": 3}, "lacks 9 tensors"),
        ({"lm_head.weight": None}, {}, "lacks 1 tensors, such as lm_head"),
        ({"lm_head.weight": None, "model.embed_tokens.weight": None}, {"tie_word_embeddings": True}, "lacks 2"),
    ],
)
def test_tensors_that_are_unused_or_missing_are_refused(tensors, config, words, llama, start_engine, tmp_path):
    with pytest.raises(ConfigError, match=words):
        start_engine(edited_copy(llama, tmp_path, tensors, **config))


@pytest.mark.parametrize("parts", [["1.w1"], ["3.w1", "3.w2", "3.w3"]])
def test_a_missing_expert_is_not_left_random(parts, tiny_model, start_engine, tmp_path):
    names = [f"model.layers.0.block_sparse_moe.experts.{part}.weight" for part in parts]
    with pytest.raises(ConfigError, match=r"cannot load the weights|lacks"):
        start_engine(edited_copy(tiny_model("mixtral"), tmp_path, dict.fromkeys(names)))


@pytest.mark.parametrize("model_type", ["llama", "glm4_moe"])
def test_harmless_extras_load(model_type, start_engine, tmp_path):
    plain = save_tiny_model(tmp_path / "plain", model_type, tie_word_embeddings=True)
    stored = load_file(plain / "model.safetensors")
    extras = {
        "lm_head.weight": stored["model.embed_tokens.weight"],
        **{f"{ATTENTION}.rotary_emb.{name}": torch.ones(8) for name in ("inv_freq", "cos_cached", "sin_cached")},
        **{name.replace("layers.1.", "layers.2."): stored[name] for name in stored if "layers.1." in name},
        **{name: torch.ones(4) for name in ("model.layers.2.eh_proj.weight", "mtp.fc.weight", "v_head.summary.bias")},
    }
    model = edited_copy(plain, tmp_path / "extras", extras)
    assert start_engine(model).generate(PROMPT).tokens == reference_tokens(plain, PROMPT)


@pytest.mark.parametrize("layout", ["current", "added_tokens_decoder", "special_tokens_map"])
def test_the_token_that_only_the_tokenizer_names_ends_a_reply(layout, llama, start_engine, tmp_path):
    reply = reference_tokens(llama, PROMPT)
    end, words = f"<{reply[3]}>", {f"<{token}>": token for token in range(VOCAB)}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "<0>")), eos_token=end).save_pretrained(
        tmp_path
    )
    kind = {"tokenizer_class": "PreTrainedTokenizerFast"}
    files = {
        "added_tokens_decoder": {
            "tokenizer_config.json": kind | {"eos_token": end, "added_tokens_decoder": {reply[3]: {"content": end}}}
        },
        "special_tokens_map": {
            "tokenizer_config.json": kind,
            "special_tokens_map.json": {"eos_token": {"content": end}},
        },
    }
    model = edited_copy(llama, tmp_path, files={"generation_config.json": {"eos_token_id": 2}, **files.get(layout, {})})
    assert AutoTokenizer.from_pretrained(model).eos_token_id == reply[3]

    engine = start_engine(model)
    answer = engine.generate(PROMPT, ignore_eos=False)
    assert (answer.tokens, answer.finish_reason) == (reply[:4], "stop")
    assert engine.generate(PROMPT).tokens == reply
