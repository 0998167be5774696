"""Adapters of experts and routers, in whole engines, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.request import CachedTokens
from kvrelay.errors import ConfigError
from tests.support.adapters import ON_EXPERTS, edit_json, peft_tokens, save_adapter
from tests.support.models import random_prompt, reference_tokens

PROMPT = random_prompt(40)
SETTINGS = {
    "x": {"target_parameters": ON_EXPERTS},
    "y": {"r": 3, "target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]},
    "z": {"target_modules": [], "target_parameters": ["gate_up_proj", "router.weight", "gate.weight"]},
}


def answers_of(engine, names):
    answers = [engine.submit(PROMPT, adapter=name) for name in names]
    engine.finish(*answers)
    engine.drain()
    return answers


@pytest.mark.parametrize(
    ("model_type", "ranks"),
    [
        *((name, {}) for name in ("qwen3_moe", "mixtral", "glm4_moe")),
        ("gpt_oss", {"tensor_parallel_size": 2}),
        ("qwen3_moe", {"tensor_parallel_size": 2, "enable_attention_dp": True, "moe_expert_parallel_size": 2}),
    ],
    ids=str,
)
def test_a_batch_of_adapters_equals_peft_cold_and_from_the_pool(model_type, ranks, tiny_model, start_engine, tmp_path):
    model = tiny_model(model_type)
    folders = {name: save_adapter(tmp_path / name, model, **settings) for name, settings in SETTINGS.items()}
    names, shared = [None, *folders], {"lora_adapters": folders, "pool": tmp_path / "pool"}
    expected = [peft_tokens(model, folders.get(name), PROMPT) for name in names]

    cold = answers_of(start_engine(model, **shared, **ranks), names)
    hits = answers_of(start_engine(model, **shared), names)

    assert expected[0] not in expected[1::2]
    assert [answer.tokens for answer in cold] == [answer.tokens for answer in hits] == expected
    assert [answer.cached for answer in cold + hits] == [CachedTokens()] * 4 + [CachedTokens(pool=32)] * 4


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_matrices_for_single_experts_equal_a_checkpoint_that_has_them_merged(
    model_type, tiny_model, start_engine, tmp_path
):
    """A checkpoint has each expert's matrices under the names that adapters made with transformers 4 use."""
    model, adapter, merged = tiny_model(model_type), tmp_path / "adapter", tmp_path / "merged"
    weights, updates = load_file(model / "model.safetensors"), {}
    for name in [name for name in weights if ".experts." in name and ".experts.2." not in name]:
        a, b = 0.2 * torch.randn(2, weights[name].shape[1]), 0.2 * torch.randn(len(weights[name]), 2)
        weights[name] = weights[name] + 1.5 * b @ a
        updates |= {
            f"base_model.model.{name.removesuffix('weight')}lora_{h}.weight": m for h, m in (("A", a), ("B", b))
        }
    for folder, file, tensors in ((adapter, "adapter_model", updates), (merged, "model", weights)):
        folder.mkdir()
        save_file(tensors, folder / f"{file}.safetensors", {"format": "pt"})
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3}))
    (merged / "config.json").write_text((model / "config.json").read_text())

    answer = start_engine(model, lora_adapters={"x": adapter}).generate(PROMPT, adapter="x")

    assert answer.tokens == reference_tokens(merged, PROMPT) != reference_tokens(model, PROMPT)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_parameters": ON_EXPERTS[:1]}, "experts, which .* does not target"),
        ({"r": 3}, "over all experts, should have rank 15"),
        ({"r": 2}, r"experts\.4\.\w+ is not a linear layer, a router or an unquantized expert"),
        ({"r": 8}, "has weights for only 2 of the 4 experts"),
    ],
)
def test_a_config_that_does_not_fit_the_stacked_weights_is_refused(changes, words, tiny_model, start_engine, tmp_path):
    model = tiny_model("gpt_oss")
    adapter = save_adapter(tmp_path, model, target_modules=[], target_parameters=ON_EXPERTS)
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ConfigError, match=words):
        start_engine(model, lora_adapters={"x": adapter})
