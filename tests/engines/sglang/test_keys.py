"""What must make a miss, or be refused. Each miss stands beside a hit that differs in that one thing."""

import json
import shutil
import time
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvrelay.sglang import identity
from tests.engines.sglang.caches import BACKEND, PAGE
from tests.support.models import random_prompt

PROMPT = random_prompt(4 * PAGE)
FP8 = {"dtype": torch.float8_e4m3fn, "kv_cache_dtype": "fp8_e4m3"}


def test_other_weights_in_a_folder_of_the_same_name(folder_pool, start, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    start(folder_pool, folder).compute(PROMPT)
    shutil.copytree(tiny_model(seed=1), folder, dirs_exist_ok=True)
    assert start(folder_pool, folder).prefetch(PROMPT) == 0
    assert start(folder_pool, tiny_model(), served_model_name="another name").prefetch(PROMPT) == len(PROMPT)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"dtype": torch.float16}),
        (FP8, {"dtype": torch.float8_e5m2, "kv_cache_dtype": "fp8_e5m2"}),
        ({}, {"json_model_override_args": '{"rms_norm_eps": 0.01}'}),
        ({}, {"quantization": "fp8"}),
        ({}, {"attention_backend": "triton"}),
        ({"tp_size": 2}, {"tp_size": 2, "rank": 1}),
        ({"tp_size": 2}, {"tp_size": 4}),
    ],
    ids=str,
)
def test_settings_that_shape_the_kv(one, other, folder_pool, start):
    start(folder_pool, **one).compute(PROMPT)
    assert start(folder_pool, **other).prefetch(PROMPT) == 0
    assert start(folder_pool, **one).prefetch(PROMPT) == len(PROMPT)


def test_a_gpu_on_which_the_same_flag_means_another_fp8_format(folder_pool, start, monkeypatch):
    start(folder_pool, **FP8).compute(PROMPT)
    assert start(folder_pool, **FP8).prefetch(PROMPT) == len(PROMPT)
    monkeypatch.setattr(fp8_kernel, "fp8_dtype", torch.float8_e4m3fnuz)
    assert start(folder_pool, **FP8).prefetch(PROMPT) == 0


def test_every_rank_of_an_mla_model_loads_what_the_first_saved(folder_pool, start):
    computed = start(folder_pool, kind="mla", tp_size=2).compute(PROMPT)
    second = start(folder_pool, kind="mla", tp_size=2, rank=1)
    assert second.prefetch(PROMPT) == len(PROMPT)
    assert torch.equal(second.prefetched(), computed["kv"])


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_a_salt_or_an_adapters_id(field, folder_pool, start):
    start(folder_pool).compute(PROMPT, **{field: "a"})
    reader = start(folder_pool)
    assert [reader.prefetch(PROMPT, **{field: value}) for value in (None, "b", "a")] == [0, 0, len(PROMPT)]


def save_adapter(folder, value):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "target_modules": ["k_proj"]}))
    name = "base_model.model.model.layers.0.self_attn.k_proj"
    tensors = {f"{name}.lora_A.weight": torch.full((2, 64), value), f"{name}.lora_B.weight": torch.ones(32, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return {"enable_lora": True, "lora_paths": [f"mine={folder}"]}


def save_scales(folder, value):
    folder.mkdir(exist_ok=True)
    (folder / "scales.json").write_text(json.dumps({"kv_cache": {"scaling_factor": {"0": {"0": value}}}}))
    return FP8 | {"quantization_param_path": str(folder / "scales.json")}


@pytest.mark.parametrize("save", [save_adapter, save_scales])
def test_other_content_at_the_same_path(save, folder_pool, start, tmp_path):
    start(folder_pool, **save(tmp_path / "files", 1.0)).compute(PROMPT)
    assert start(folder_pool, **save(tmp_path / "files", 2.0)).prefetch(PROMPT) == 0
    assert start(folder_pool, **save(tmp_path / "files", 1.0)).prefetch(PROMPT) == len(PROMPT)


@pytest.mark.parametrize(
    "update",
    [
        *("update_weights_from_disk", "update_weights_from_tensor", "update_weights_from_ipc"),
        *("load_weights_from_distributed", "begin_weight_update"),
    ],
)
def test_once_weights_are_replaced_nothing_is_loaded_or_saved(update, folder_pool, start):
    start(folder_pool).compute(PROMPT)
    cache = start(folder_pool)
    assert cache.prefetch(PROMPT) == len(PROMPT)
    cache.tree.reset()
    with suppress(TypeError):  # there is no model to update, and an update that fails counts too
        getattr(WeightUpdater, update)()
    assert cache.prefetch(PROMPT) == 0
    cache.compute(random_prompt(len(PROMPT), 1))
    assert cache.counter("pages_saved") == 0

    cache.tree.detach_storage_backend()
    is_attached, message = cache.tree.attach_storage_backend("dynamic", json.dumps(BACKEND | folder_pool))
    assert not is_attached and "weights have been replaced" in message


def test_a_first_attachment_to_a_running_server_is_refused(folder_pool, start):
    cache = start(folder_pool, hicache_storage_backend=None)
    is_attached, message = cache.tree.attach_storage_backend("dynamic", json.dumps(BACKEND | folder_pool))
    assert not is_attached and "when SGLang starts" in message


def test_files_that_changed_after_the_start_are_refused(folder_pool, start, tiny_model, tmp_path, monkeypatch):
    before = time.time() - 1
    monkeypatch.setattr(identity, "_started_at", lambda: before)
    with pytest.raises(ValueError, match="has changed since"):
        start(folder_pool, shutil.copytree(tiny_model(), tmp_path / "model"))


@pytest.mark.parametrize(
    ("settings", "options", "error"),
    [
        ({}, {"page_size": 1}, "--page-size 1"),
        ({}, {"load_format": "dummy"}, "load format 'dummy'"),
        ({}, {"kind": "wide values"}, "AsymmetricMHATokenToKVPoolHost"),
        ({}, {"custom_weight_loader": ["my.loader"]}, "custom_weight_loader"),
        ({}, {"enable_memory_saver": True}, "--enable-weights-cpu-backup"),
        ({}, {"speculative_algorithm": "STANDALONE"}, "speculative_algorithm"),
        ({"max_sise": "1GiB"}, {}, "unknown key 'max_sise'"),
    ],
    ids=str,
)
def test_refusals(settings, options, error, folder_pool, start, tiny_model):
    draft = {"speculative_draft_model_path": str(tiny_model())} if "speculative_algorithm" in options else {}
    with pytest.raises(ValueError, match=error):
        start(folder_pool | settings, **options, **draft)


def test_one_server_does_not_claim_to_have_cleared_the_pool(folder_pool, start):
    assert start(folder_pool).tree.clear_storage_backend() is False
