"""Fingerprints taken from files, against those that our engine takes from the loaded model."""

import json
import shutil
import time

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.checkpoint.architectures import DENSE
from kvrelay.checkpoint.config_keys import unjudged_keys
from kvrelay.checkpoint.families import FAMILIES
from kvrelay.checkpoint.files import resolve_model
from kvrelay.errors import ConfigError
from kvrelay.model import file_hashes
from kvrelay.model.file_fingerprint import Fingerprint, fingerprint_checkpoint
from kvrelay.model.fingerprint import fingerprint
from kvrelay.model.load import read_module
from kvrelay.model.lora_files import adapter_digest, fingerprint_adapter, read_adapter
from tests.support.models import SMOL, edited_copy, reference_model, save_tiny_model

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def from_files(folder, dtype="float32", overrides=None, **options):
    config = AutoConfig.from_pretrained(folder)
    config.update(overrides or {})
    return fingerprint_checkpoint(folder, config, getattr(torch, dtype), **options)


def as_loaded(folder, dtype="float32"):
    return Fingerprint(fingerprint(read_module(folder, dtype, torch.device("cpu"), "auto", "eager")))


def resaved(source, folder, dtype=torch.float32, **options):
    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model_type", DENSE)
def test_a_dense_family_has_our_engines_fingerprint(model_type, dtype, tiny_model):
    assert from_files(tiny_model(model_type), dtype) == as_loaded(tiny_model(model_type), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_shards_in_half_precision_read_in_many_pieces(dtype, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_PIECE_BYTES", 1000)
    folder = resaved(llama, tmp_path, torch.bfloat16, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert from_files(folder, dtype) == as_loaded(folder, dtype)


@pytest.mark.slow
def test_a_published_model_is_found_by_its_name():
    folder, config = resolve_model(SMOL), AutoConfig.from_pretrained(SMOL)
    assert fingerprint_checkpoint(SMOL, config, torch.bfloat16) == as_loaded(folder, "bfloat16")


@pytest.mark.parametrize("stored", ["embeddings", "head", "both", "both, and they differ", "no prefix"])
def test_tied_embeddings_however_they_are_stored(stored, llama, tmp_path):
    weights = load_file(llama / "model.safetensors")
    renamed = dict.fromkeys(weights) | {name[6:]: weights[name] for name in weights if name != HEAD}
    changes = {"embeddings": {HEAD: None}, "head": {EMBEDDINGS: None}, "both": {HEAD: weights[EMBEDDINGS]}}
    folder = edited_copy(llama, tmp_path, (changes | {"no prefix": renamed}).get(stored), tie_word_embeddings=True)
    assert from_files(folder) == as_loaded(folder)


def test_leftovers_of_old_checkpoints_have_no_say(llama, tmp_path):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    folder = edited_copy(llama, tmp_path, buffer, unsloth_fixed=True, rope_interleaved=False)
    (folder / "training_args.bin").write_bytes(b"anything")
    assert from_files(folder) == as_loaded(llama)


def test_an_override_counts_as_if_the_file_said_so(llama, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    overridden = from_files(llama, overrides={"rope_parameters": rope})
    assert overridden == as_loaded(edited_copy(llama, tmp_path, rope_parameters=rope)) != as_loaded(llama)


@pytest.mark.parametrize(
    ("overrides", "options", "reason"),
    [
        ({"is_causal": False}, {}, "is_causal"),
        ({"rope_interleaved": True}, {}, "rope_interleaved"),
        ({"architectures": ["LlamaBidirectionalModel"]}, {}, "LlamaBidirectionalModel"),
        ({"num_hidden_layers": 1}, {}, "num_hidden_layers"),
        ({"attention_bias": True}, {}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "dynamic"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({}, {"quantization": "fp8"}, "fp8"),
        ({}, {"load_format": "pt"}, "load format"),
    ],
)
def test_what_only_another_engine_would_act_on_gives_another_fingerprint(overrides, options, reason, llama):
    found = from_files(llama, overrides=overrides, **options)
    assert found.value != as_loaded(llama).value and reason in found.why_not_ours


@pytest.fixture(scope="module")
def unjudged(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("granite"), "granite")


def test_all_that_may_shape_the_kv_of_an_unjudged_family_counts(unjudged, tmp_path):
    norm = load_file(unjudged / "model.safetensors")["model.norm.weight"]
    copies = [
        {"tensors": {"model.norm.weight": norm + 1e-6}},
        {"tensors": {"model.layers.0.self_attn.k_scale": torch.ones(1).to(torch.float8_e4m3fn)}},
        {"attention_multiplier": 0.5},
        {"a_section": {"a_key": 1}},
        {"a_section": {"a_key": 2}},
        {"files": {"hf_quant_config.json": {"quantization": {"kv_cache_quant_algo": "FP8"}}}},
        {"files": {"preprocessor_config.json": {"image_mean": 0.5}}},
        {"files": {"preprocessor_config.json": {"image_mean": 0.4}}},
    ]
    found = [from_files(edited_copy(unjudged, tmp_path / str(i), **changes)) for i, changes in enumerate(copies)]
    found += [from_files(unjudged), from_files(unjudged, "bfloat16"), from_files(unjudged, quantization="fp8")]
    assert len({each.value for each in found}) == len(found)


def test_the_path_shards_and_notes_of_an_unjudged_family_do_not(unjudged, tmp_path):
    sharded = resaved(unjudged, tmp_path, max_shard_size="50KB")
    assert from_files(sharded, overrides={"use_cache": False}) == from_files(unjudged)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.gguf"])
def test_every_byte_of_other_formats_counts(name, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_RUN_BYTES", 4)
    shutil.copy(llama / "config.json", tmp_path)
    found = set()
    for data in (b"aaaabbbbc", b"aaaabbbbd", b"bbbbaaaac"):
        (tmp_path / name).write_bytes(data)
        found.add(from_files(tmp_path).value)
    assert len(found) == 3


def test_weights_beside_those_that_we_would_load_count(llama, unjudged, tmp_path):
    folder = edited_copy(llama, tmp_path)
    shutil.copy(unjudged / "model.safetensors", folder / "consolidated.safetensors")
    assert from_files(folder).value != as_loaded(llama).value


def test_weights_are_found_in_the_engines_download_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    shutil.copytree(llama, tmp_path / "models--a--b" / "snapshots" / ("c" * 40))
    config, options = AutoConfig.from_pretrained(llama), {"revision": "c" * 40, "download_dir": str(tmp_path)}
    assert fingerprint_checkpoint("a/b", config, torch.float32, **options) == as_loaded(llama)


def test_what_cannot_be_named_is_refused(llama, tmp_path):
    config, folder = AutoConfig.from_pretrained(llama), edited_copy(llama, tmp_path / "copy")
    with pytest.raises(ConfigError, match="load format 'dummy'"):
        from_files(llama, load_format="dummy")
    with pytest.raises(ConfigError, match="neither on this host"):
        fingerprint_checkpoint("s3://bucket/a/model", config, torch.float32)
    with pytest.raises(ConfigError, match="holds no weights"):
        fingerprint_checkpoint(tmp_path, config, torch.float32)
    with pytest.raises(ConfigError, match="has changed since"):
        from_files(folder, loaded_after=time.time() - 60)
    weights = folder / "model.safetensors"
    for data, error in ((weights.read_bytes()[:-1], "cut short"), (b"version https://git-lfs", "not a safetensors")):
        weights.write_bytes(data)
        with pytest.raises(ConfigError, match=error):
            from_files(folder)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_config_key_is_in_the_fingerprint_or_known_not_to_matter(model_type):
    values = AutoConfig.for_model(model_type).to_dict()
    assert unjudged_keys({key: 0 if value is None else value for key, value in values.items()}) == []


def save_adapter(model, folder, seed=0, **options):
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False, **options)
    get_peft_model(type(reference_model(model)).from_pretrained(model), config).save_pretrained(folder)
    return folder


def test_plain_lora_has_our_engines_digest(llama, tmp_path):
    folder = save_adapter(llama, tmp_path)
    assert fingerprint_adapter(folder) == Fingerprint(adapter_digest(read_adapter(folder)).hex())


@pytest.mark.parametrize("options", [{"use_dora": True}, {"alpha_pattern": {".*": 4}}])
def test_any_other_adapter_is_named_by_its_files(options, llama, tmp_path):
    variants = [{}, {"seed": 1}, {"lora_alpha": 3}]
    folders = [save_adapter(llama, tmp_path / str(i), **options, **more) for i, more in enumerate(variants)]
    found = [fingerprint_adapter(folder) for folder in folders]
    assert len({each.value for each in found}) == 3 and all(each.why_not_ours for each in found)

    path = folders[0] / "adapter_config.json"
    values = json.loads(path.read_text())
    moved = {"base_model_name_or_path": "elsewhere", "target_modules": values["target_modules"][::-1]}
    path.write_text(json.dumps(values | moved))
    assert fingerprint_adapter(folders[0]) == found[0]
