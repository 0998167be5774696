"""Names the model that vLLM runs. vLLM's own block hashes cover none of this."""

import json
from typing import Any

import vllm
from vllm.config import ModelConfig, VllmConfig

from kvrelay.core.hashing import digest
from kvrelay.core.layout import LayerSpec, group_layers
from kvrelay.model.file_fingerprint import Fingerprint, fingerprint_checkpoint
from kvrelay.vllm.layout import Cache
from kvrelay.vllm.messages import Identity
from kvrelay.vllm.parity import why_untested

_MEDIA_SETTINGS = ("mm_device_do_normalize", "mm_encoder_attn_dtype", "video_pruning_rate", "video_pruning_method")
"""Those that act after the processor, whose output is hashed with each request."""
_SCALES = ("_k_scale", "_v_scale")


def identify(config: VllmConfig, cache: Cache, model: Any) -> tuple[Identity, str | None]:
    """Also gives the reason why our own engine cannot use these pages, if there is one."""
    files, draft = _fingerprint(config, config.model_config), _draft(config)
    spec, num_ranks = cache.layout.spec, config.parallel_config.tensor_parallel_size
    why_private = files.why_not_ours or why_untested(config.model_config.hf_config) or _why_private(config, cache)
    if why_private is None:
        fingerprint, num_shards = files.value, config.model_config.get_total_num_kv_heads() // spec.num_kv_heads
    else:
        # Of a model that no test has seen, we cannot say which heads a rank holds. Latent attention has just one.
        num_shards = 1 if config.model_config.use_mla and spec.num_kv_heads == 1 else num_ranks
        fingerprint = digest(
            engine=f"vllm {vllm.__version__}",
            model=files.value,
            settings=json.dumps(_settings(config, cache, model), sort_keys=True, default=repr),
            format=cache.private_format,
            shards=num_shards,
            draft=draft and f"{config.speculative_config.method} {_fingerprint(config, draft).value}",
        ).hex()
    return Identity(spec, fingerprint, num_shards, draft is not None, _attention_share(config, model)), why_private


def _fingerprint(config: VllmConfig, model: ModelConfig) -> Fingerprint:
    return fingerprint_checkpoint(
        model.model_weights or model.model,
        model.hf_config,
        model.dtype,
        quantization=model.quantization,
        load_format=config.load_config.load_format,
        revision=model.revision,
        download_dir=config.load_config.download_dir,
        loaded_after=int(config.instance_id) / 1e9,  # the time at which vLLM's settings were made, in nanoseconds
    )


def _draft(config: VllmConfig) -> ModelConfig | None:
    """Of a draft head that keeps KV beside the model's. Guesses from n-grams keep none."""
    drafts = config.speculative_config
    return drafts.draft_model_config if drafts and (drafts.use_eagle() or drafts.uses_draft_model()) else None


def _why_private(config: VllmConfig, cache: Cache) -> str | None:
    model, spec = config.model_config, cache.layout.spec
    our_groups = group_layers([LayerSpec(getattr(layer, "sliding_window", None)) for layer in cache.layers])
    reasons = {
        "vLLM does not run it with its own class": model.using_transformers_backend() or model.model_class_overrides,
        "it does not generate text": model.runner_type != "generate",
        "its KV is quantized, or in an order of the attention backend's own": cache.private_format,
        "its KV has another dtype than its weights": f"torch.{spec.dtype}" != str(model.dtype),
        "its pages hold a draft head's KV": _draft(config),
        "vLLM puts other layers together in a page": set(spec.groups) != set(our_groups),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _settings(config: VllmConfig, cache: Cache, model: Any) -> dict[str, Any]:
    """What shapes KV in vLLM, and is in no file of the model."""
    settings, media = config.model_config, config.model_config.multimodal_config
    return {
        "class": f"{type(model).__module__}.{type(model).__qualname__}",
        "max_model_len": settings.max_model_len,  # LongRoPE, for one, takes its factors by it
        "quantization": settings.quantization_config,
        "windows": [getattr(layer, "sliding_window", None) for layer in cache.layers],
        "scales": [[getattr(layer, name).tolist() for name in _SCALES] for layer in cache.layers],
        "media": media and {name: getattr(media, name, None) for name in _MEDIA_SETTINGS},
    }


def _attention_share(config: VllmConfig, model: Any) -> float:
    """The work of attending to one earlier token, as a share of a token's other work. It only sharpens estimates."""
    settings, parallel = config.model_config, config.parallel_config
    width = settings.get_num_attention_heads(parallel) * settings.get_head_size()
    return float(2 * settings.get_num_layers(parallel) * width / sum(each.numel() for each in model.parameters()))
