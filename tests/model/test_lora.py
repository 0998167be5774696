"""Adapters on transformers' own model, against PEFT, with no engine."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from kvrelay.errors import ConfigError
from kvrelay.model.load import load_module
from kvrelay.model.lora import MAX_ADAPTERS, Adapters
from tests.support.adapters import edit_json, peft_model, save_adapter
from tests.support.models import random_prompt

TOKENS = torch.tensor([random_prompt(12)])
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.lora_B.weight"


def load(model, dtype="float32"):
    return load_module(model, dtype, torch.device("cpu"), "auto", "eager")


@torch.inference_mode()
def logits(module, adapters=None, number=0):
    if adapters:
        adapters.select(torch.full(TOKENS.shape[1:], number))
    return module(input_ids=TOKENS).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model(), target_modules=["q_proj", "down_proj"])


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def edit_tensors(adapter, changes):
    path = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def test_adapters_of_every_setting_each_equal_peft_side_by_side(llama, tmp_path):
    settings = [
        {},
        {"r": 9, "lora_alpha": 5, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
        {"rank_pattern": {"v_proj": 2, "^model.layers.1.mlp.up_proj": 7}, "alpha_pattern": {r"0\.self_attn\..*": 3}},
        {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1], "lora_dropout": 0.5},
        {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["gate_proj"], "init_lora_weights": "gaussian"},
        {"init_lora_weights": "orthogonal", "task_type": "CAUSAL_LM"},
    ]
    folders = {f"n{i}": save_adapter(tmp_path / str(i), llama, i, **each) for i, each in enumerate(settings)}
    module = load(llama)
    base = logits(module)
    adapters = Adapters(module, folders)

    assert list(adapters.digests) == list(folders)
    assert torch.equal(logits(module, adapters, 0), base)
    for number, folder in enumerate(folders.values(), 1):
        expected = logits(peft_model(llama, folder))
        assert (expected - base).abs().max() > 0.1
        assert_close(logits(module, adapters, number), expected)


@pytest.mark.parametrize("model_type", ["qwen2", "phi3", "gemma3_text", "qwen3_moe", "gpt_oss"])
def test_other_architectures_equal_peft(model_type, tiny_model, tmp_path):
    model = tiny_model(model_type)
    save_adapter(tmp_path, model, target_modules=["q_proj", "qkv_proj", "o_proj"])
    module = load(model)
    assert_close(logits(module, Adapters(module, {"x": tmp_path}), 1), logits(peft_model(model, tmp_path)))


def test_the_language_model_of_smolvlm_can_be_adapted_and_its_encoder_cannot(vlm, tmp_path):
    loader = AutoModelForImageTextToText
    text = save_adapter(
        tmp_path / "text", vlm, loader=loader, target_modules=r".*text_model.*_proj", rank_pattern={"text_model.*": 2}
    )
    both = save_adapter(tmp_path / "both", vlm, loader=loader, target_modules=["q_proj"])
    module = load(vlm)

    with pytest.raises(ConfigError, match=r"adapting model\.vision_model"):
        Adapters(module, {"x": both})
    assert_close(logits(module, Adapters(module, {"x": text}), 1), logits(peft_model(vlm, text, loader)))


def test_an_adapter_that_overflows_spoils_no_other_token(llama, adapter):
    edit_tensors(adapter, {A: torch.full((4, 64), 6e4)})
    module = load(llama, "float16")
    linear, hidden = module.model.layers[0].self_attn.q_proj, torch.ones(1, 2, 64, dtype=torch.float16)
    base = linear(hidden)

    Adapters(module, {"x": adapter}).select(torch.tensor([0, 1]))

    assert torch.equal(linear(hidden)[0, 0], base[0, 0])
    assert not linear(hidden)[0, 1].isfinite().any()


def digest_of(llama, adapter):
    return Adapters(load(llama), {"x": adapter}).digests["x"]


def test_a_digest_ignores_name_path_order_and_idle_settings(llama, saved, adapter, tmp_path):
    config = adapter / "adapter_config.json"
    edit_json(config, lora_dropout=0.3, base_model_name_or_path="elsewhere", lora_alpha=8.0, note="retrained")
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    other = save_adapter(tmp_path / "other", llama, seed=1)

    assert Adapters(load(llama), {"first": other, "y": adapter}).digests["y"] == digest_of(llama, saved)


@pytest.mark.parametrize("changes", [{"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}])
def test_a_digest_follows_each_setting_that_scales(changes, llama, saved, adapter):
    edit_json(adapter / "adapter_config.json", **changes)
    assert digest_of(llama, adapter) != digest_of(llama, saved)


@pytest.mark.parametrize("name", [A, B])
def test_a_digest_follows_one_weight(name, llama, saved, adapter):
    tensor = load_file(saved / "adapter_model.safetensors")[name].clone()
    tensor[-1, -1] += 1e-4
    edit_tensors(adapter, {name: tensor})
    assert digest_of(llama, adapter) != digest_of(llama, saved)


def test_golden_digest(llama, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 3}')
    weights = {A: torch.arange(128.0).view(2, 64), B: torch.arange(128.0).view(64, 2)}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    assert digest_of(llama, tmp_path).hex() == "17785466d9aeb7b0d29ea58e2b0db7b5223ba57ec87fac2f842716d497530096"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "DoRA"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [1, 2]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"use_something_new": True}, "use_something_new"),
        ({"arrow_config": {"top_k": 2}}, "arrow_config"),
        ({"r": 8}, "should have rank 8"),
        ({"r": 513}, "r: .* 512"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"lora_alpha": 1e300}, "not finite"),
        ({"rank_pattern": {"(": 2}}, "bad pattern"),
        ({"target_modules": ["q_proj"]}, "down_proj, which .* does not target"),
        ({"exclude_modules": ["q_proj"]}, "q_proj, which .* does not target"),
        ({"layers_to_transform": 0}, r"layers\.1.* does not target"),
    ],
)
def test_settings_that_cannot_be_reproduced_are_refused_by_name(changes, words, llama, adapter):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ConfigError, match=f"LoRA adapter 'x': .*{words}"):
        digest_of(llama, adapter)


def pair(target):
    return {f"base_model.model.{target}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({B: None}, "lora_B.weight is missing"),
        ({A: torch.ones(4, 65)}, "another model"),
        ({A: torch.ones(4)}, "not a matrix"),
        ({A: torch.ones(4, 64, dtype=torch.int8)}, "not a matrix"),
        ({B: torch.full((64, 4), torch.nan)}, "not finite"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 4)}, "lora_embedding_A"),
        (pair("lm_head"), "adapting lm_head"),
        (pair("model.layers.2.self_attn.q_proj"), "not a linear layer"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), "experts"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(changes, words, llama, adapter):
    edit_json(adapter / "adapter_config.json", target_modules=".*")
    edit_tensors(adapter, changes)
    with pytest.raises(ConfigError, match=words):
        digest_of(llama, adapter)


def test_bad_files_and_too_many_adapters_are_refused(llama, adapter):
    weights = adapter / "adapter_model.safetensors"
    with pytest.raises(ConfigError, match="too many"):
        Adapters(load(llama), {str(number): adapter for number in range(MAX_ADAPTERS + 1)})
    with pytest.raises(ConfigError, match=r"cannot read .*adapter_config\.json"):
        digest_of(llama, adapter / "absent")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=r"cannot read .*safetensors"):
        digest_of(llama, adapter)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(ConfigError, match="pickle"):
        digest_of(llama, adapter)
