"""All that shapes a page and that SGLang's keys leave out. They cover tokens, salt, images and an adapter's id."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt import runtime_context as settings
from sglang.srt.environ import envs
from sglang.version import __version__ as sglang_version

from kvrelay.core.hashing import digest
from kvrelay.errors import ConfigError
from kvrelay.model.file_fingerprint import fingerprint_checkpoint, unchanged
from kvrelay.model.file_hashes import stored_digest
from kvrelay.model.lora_files import fingerprint_adapter

_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_KEYED = {
    "model": (
        *("kv_cache_dtype", "model_impl", "model_loader_extra_config", "is_embedding"),
        *("modelopt_quant", "quantize_and_serve"),
    ),
    "device": ("device",),
    "exec.kernel": ("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    "exec.features": ("enable_encoder_swa_bounded_replay", "enable_decoder_swa_bounded_replay", "enable_mis"),
    "exec.comm": ("enable_quant_communications",),
    "lora": ("lora_target_modules",),
    "mm": ("enable_multimodal", "mm_process_config"),
}
_OTHER_WEIGHTS = "the weights need not be those in the model's files"
_SPLIT_PAGES = "a rank need not hold whole pages"
_REFUSED = {
    # section, setting, its harmless value, and why no other is
    ("model", "custom_weight_loader", None, _OTHER_WEIGHTS),
    ("model", "modelopt_checkpoint_restore_path", None, _OTHER_WEIGHTS),
    ("model", "weight_cache_mode", "off", _OTHER_WEIGHTS),
    ("exec.moe", "kt_weight_path", None, _OTHER_WEIGHTS),
    ("exec.dllm", "dllm_algorithm", None, "a token's KV depends on those after it"),
    ("spec", "speculative_algorithm", "NGRAM", "a draft model has KV of its own"),
    ("parallel", "attn_cp_size", 1, _SPLIT_PAGES),
    ("parallel", "enable_dsa_cache_layer_split", False, _SPLIT_PAGES),
}


def check_settings() -> None:
    for section, name, harmless, reason in sorted(_REFUSED, key=str):
        if (value := _setting(section, name)) and value != harmless:
            raise ConfigError(f"SGLang's {name} ({value}) is not supported with the pool: {reason}")
    if (dtype := settings.get_model().kv_cache_dtype) not in _KV_DTYPES:
        raise ConfigError(f"--kv-cache-dtype {dtype} is not supported with the pool; use {', '.join(_KV_DTYPES)}")
    features = settings.get_exec().features
    if features.enable_memory_saver and not features.enable_weights_cpu_backup:
        raise ConfigError(f"--enable-memory-saver needs --enable-weights-cpu-backup with the pool, or {_OTHER_WEIGHTS}")


def fingerprint(ranks: Any, host_pools: dict[str, Any]) -> str:
    """`ranks` is SGLang's `HiCacheStorageConfig`. Each rank has keys of its own, and SGLang sees to it that all hit."""
    keyed = {name: _setting(section, name) for section, names in _KEYED.items() for name in names}
    shapes = {name: (pool.start_layer, pool.layer_num, str(pool.dtype)) for name, pool in host_pools.items()}
    return digest(
        engine=f"sglang {sglang_version}",
        model=_model(),
        kv_scales=_kv_scales(),
        adapters=_adapters(),
        settings=json.dumps(keyed, sort_keys=True, default=sorted),
        device_format=_device_format(),
        host_pools=json.dumps(shapes, sort_keys=True),
        tensor_rank=None if ranks.is_mla_model else f"{ranks.tp_rank}/{ranks.tp_size}",  # MLA's pages are alike on all
        pipeline_rank=f"{ranks.pp_rank}/{ranks.pp_size}",
    ).hex()


def _setting(section: str, name: str) -> Any:
    top, _, inner = section.partition(".")
    values = getattr(settings, f"get_{top}")()
    return getattr(getattr(values, inner) if inner else values, name)


@cache
def _started_at() -> float:
    """This process loads the weights, so it read none before."""
    return psutil.Process().create_time()


def _device_format() -> str:
    """A host pool copies bytes unread. SGLang calls AMD's GPUs cuda too, but their FP8 formats are others."""
    layout = (envs.SGLANG_USE_HND_KVCACHE.get(), envs.SGLANG_AITER_KV_CACHE_LAYOUT.get())
    return json.dumps([*layout, torch.version.hip is not None, str(fp8_kernel.fp8_dtype)])


def _model() -> str:
    flags, config = settings.get_model(), settings.process_model_config()
    return fingerprint_checkpoint(
        flags.model_path,
        config.hf_config,
        config.dtype,
        quantization=config.quantization,
        load_format=flags.load_format,
        revision=flags.revision,
        download_dir=flags.download_dir,
        loaded_after=_started_at(),
    ).value


def _kv_scales() -> bytes | None:
    if not (path := settings.get_model().quantization_param_path):
        return None
    with unchanged([Path(path)], _started_at()):
        return stored_digest([Path(path)])


def _adapters() -> str:
    """The ids of those named at start-up come from their names and paths. One that is loaded later gets a random id.

    A backend cannot tell which adapter a page is of, so the content of each counts for all pages.
    """
    contents = {}
    for adapter in settings.get_lora().lora_paths or ():
        if not (folder := Path(adapter.lora_path)).is_dir():
            raise ConfigError(f"adapter {adapter.lora_name} must be in a folder on this host, for the pool to read it")
        contents[adapter.lora_id] = fingerprint_adapter(folder, loaded_after=_started_at()).value
    return json.dumps(contents, sort_keys=True)
