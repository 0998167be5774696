"""What cannot be served is refused at start-up, by name."""

from pathlib import Path

import pytest
import torch

from kvrelay.errors import ConfigError
from tests.model.drafts.checkpoints import load
from tests.support.drafts import DRAFT_VOCAB, eagle3
from tests.support.models import edited_copy, save_tiny_model

EAGLE_1 = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": None}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"decoding_type": "NGram"}, "'ngram' is not supported"),
        ({"decoding_type": "Medusa"}, "'medusa' is not supported"),
        ({"decoding_type": "DraftTarget"}, "a separate draft model with its own KV pool"),
        ({"decoding_type": "Eagle3"}, "needs speculative_model"),
        (eagle3("/nowhere"), "speculative_model /nowhere: .*does not exist"),
        ({"decoding_type": "MTP"}, "has no MTP layer"),
    ],
)
def test_settings_that_cannot_work(config, words, llama):
    with pytest.raises(ConfigError, match=words):
        load(llama, config)


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        (EAGLE_1, {"midlayer.hidden_norm.weight": None}, "EAGLE-1 or EAGLE-2"),
        ({"speculators_model_type": "dflash"}, {}, "speculators_model_type 'dflash'"),
        ({"num_hidden_layers": 2}, {}, "2 layers; an EAGLE-3 head of more than one"),
        ({"num_key_value_heads": 4}, {}, "4 KV heads of size 16 and the model has 2 of size 16"),
        ({"head_dim": 32}, {}, "2 KV heads of size 32 and the model has 2 of size 16"),
        ({"hidden_size": 128}, {}, "for a model of width 128"),
        ({"vocab_size": 600}, {}, "with 600 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": None}, {}, r"layers \[2, 1, -1\] .* has layers 0 to 1"),
        ({"eagle_aux_hidden_state_layer_ids": 3}, {}, "malformed"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"model_type": "deepseek_v3"}, {}, "model_type 'deepseek_v3'"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantized"),
        ({"use_sliding_window": True}, {}, "sliding window"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "RoPE type dynamic"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0, "alpha": 3}}, {}, "RoPE key alpha"),
        ({"model_type": "qwen3"}, {"midlayer.self_attn.q_norm.weight": torch.ones(16)}, "variant, such as .*q_norm"),
        ({"hidden_size": "wide"}, {}, "config.json is not valid"),
        ({"intermediate_size": 32}, {}, r"mlp.down_proj.weight has shape \[64, 128\], and the config means \[64, 32\]"),
        ({}, {"d2t": None}, "lacks 1 tensors, such as d2t"),
        ({}, {"d2t": torch.arange(DRAFT_VOCAB)}, "offsets, not ids"),
        ({}, {"mask_hidden": torch.ones(1)}, "unsupported variant, such as mask_hidden"),
    ],
)
def test_heads_that_do_not_fit(config, tensors, words, dense, tmp_path):
    with pytest.raises(ConfigError, match=words):
        load(dense.model, eagle3(edited_copy(dense.head, tmp_path, tensors, **config)))


@pytest.mark.parametrize("name", ["adapter_config.json", "hf_quant_config.json"])
def test_a_file_that_changes_a_heads_weights_is_not_ignored(name, dense, tmp_path):
    with pytest.raises(ConfigError, match=name):
        load(dense.model, eagle3(edited_copy(dense.head, tmp_path, files={name: {"peft_type": "LORA"}})))


@pytest.mark.parametrize("layers", [1, 2])
def test_a_whole_model_is_no_head(layers, llama, tmp_path):
    with pytest.raises(ConfigError, match="a separate draft model with its own KV pool"):
        load(llama, eagle3(save_tiny_model(tmp_path, num_hidden_layers=layers)))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_missing_and_damaged_files_are_named_and_a_pickle_is_never_run(dense, tmp_path):
    weights = edited_copy(dense.head, tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        load(dense.model, eagle3(tmp_path))

    weights.unlink()
    with pytest.raises(ConfigError, match=r"neither model\.safetensors nor pytorch_model\.bin"):
        load(dense.model, eagle3(tmp_path))

    torch.save({"fc.weight": Touching(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="holds more than tensors"):
        load(dense.model, eagle3(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({"num_nextn_predict_layers": 2}, {}, "2 MTP layers; vanilla multi-layer MTP"),
        ({"num_nextn_predict_layers": 0}, {}, "has no MTP layer"),
        ({}, {"model.layers.2.enorm.weight": None}, "lacks 1 tensors, such as enorm.weight"),
        ({}, {"model.layers.2.mlp.experts.1.up_proj.weight": None}, "mlp.experts.1.up_proj.weight"),
    ],
)
def test_mtp_layers_that_do_not_fit(config, tensors, words, mtp, tmp_path):
    with pytest.raises(ConfigError, match=words):
        load(edited_copy(mtp.model, tmp_path, tensors, **config), mtp.config)


def test_mtp_needs_glm_and_a_layer_in_its_own_checkpoint(mtp, llama, tmp_path):
    with pytest.raises(ConfigError, match="saved without its MTP layer"):
        load(save_tiny_model(tmp_path / "glm", "glm4_moe", num_nextn_predict_layers=1), mtp.config)
    with pytest.raises(ConfigError, match="not supported for model_type 'llama'"):
        load(edited_copy(llama, tmp_path / "llama", num_nextn_predict_layers=1), mtp.config)
    with pytest.raises(ConfigError, match="leave speculative_model out"):
        load(mtp.model, mtp.config | {"speculative_model": str(llama)})
