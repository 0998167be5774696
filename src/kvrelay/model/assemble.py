"""Puts one rank's model together: the checkpoint, its adapters and its draft head, each cut to the rank's share."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from kvrelay.checkpoint import gemma4
from kvrelay.checkpoint.eos import eos_tokens
from kvrelay.checkpoint.families import FAMILIES
from kvrelay.config.settings import Settings
from kvrelay.errors import ConfigError
from kvrelay.model import hook, sharding
from kvrelay.model.attention_dp import SharedMlps
from kvrelay.model.drafts.load import load_draft
from kvrelay.model.fingerprint import fingerprint, with_draft, with_fp8_kv
from kvrelay.model.hybrid_sharding import shard_hybrid_layers
from kvrelay.model.kv_scales import UNCALIBRATED, pick_scales
from kvrelay.model.load import move_module, read_config, read_module
from kvrelay.model.long_rope import fix_factors
from kvrelay.model.lora import attach_adapters
from kvrelay.model.paged_model import Attachments, PagedModel
from kvrelay.model.sharding import Group
from kvrelay.model.vision import vision_of

_SAME_ON_ALL_RANKS: Any = {
    **dict.fromkeys(("enable_attention_dp", "max_batch_size", "max_num_tokens", "max_seq_len"), True),
    "moe_expert_parallel_size": True,
    "kv_cache_config": {"tokens_per_block", "host_cache_size", "disk_cache_size"},
    "kv_connector_config": {"connector_module": True, "mooncake_store": {"role"}, "folder_store": {"role"}},
    "cache_transceiver_config": {"backend"},
}


def assemble(settings: Settings, device: torch.device, group: Group | None) -> tuple[PagedModel, str]:
    """The model, and the fingerprint of the whole of it, which is empty if no other process needs to know."""
    folder, attention = Path(settings.model), hook.register()
    is_named = bool(group or settings.kv_connector_config or settings.cache_transceiver_config)
    _refuse_what_it_lacks(read_config(folder).get_text_config(), settings)
    module = read_module(folder, settings.dtype, device, settings.load_format, attention, settings.quantization)
    fix_factors(module.model, settings.max_seq_len)
    kv_scales = pick_scales(settings, module, device)
    if not group:  # else only once it is cut, as the whole may not fit
        move_module(module, device)
    name = fingerprint(module, group.size if group else 1) if is_named else ""
    adapters = attach_adapters(module, settings)
    tensor_group, shared_mlps = None if settings.enable_attention_dp else group, None
    whole_experts = settings.moe_expert_parallel_size > 1
    if tensor_group:
        is_hybrid = FAMILIES[module.config.model_type].is_hybrid
        kv_copies = sharding.ranks_per_kv_head(module.config, tensor_group.size)
        shard_layers = shard_hybrid_layers if is_hybrid else partial(sharding.shard_layers, kv_copies=kv_copies)
        shard_layers(module.model.layers, tensor_group, whole_experts=whole_experts)
        sharding.shard_vocabulary(module.model.embed_tokens, module.lm_head, tensor_group)
    elif group:
        sharding.cut_mlps(module.model.layers, group, whole_experts=whole_experts)
        shared_mlps = SharedMlps(module.model.layers, group, adapters.select if adapters else None)
    if group:
        move_module(module, device)

    draft = None
    if config := settings.speculative_config:
        draft = load_draft(config, folder, module, attention, settings.load_format == "dummy")
        name = with_draft(name, draft) if is_named else ""
        if tensor_group:  # its KV shares the model's pages. An attention-DP owner drafts alone.
            shard_layers(list(draft.layers), tensor_group, whole_experts=whole_experts)
    if kv_scales:
        kv_scales += [UNCALIBRATED] * (len(draft.layers) if draft else 0)
        name = with_fp8_kv(name, kv_scales) if is_named else ""
    max_drafts = config.max_draft_len if config else 0
    if group:  # before the first pass, whose collectives would not match, nor wait so long
        shared = settings.model_dump_json(include=_SAME_ON_ALL_RANKS)
        group.check_alike(f"{name} {adapters and adapters.digests} {max_drafts} {shared}")
    attached = Attachments(vision_of(module), adapters, draft, max_drafts, tensor_group, shared_mlps, tuple(kv_scales))
    return PagedModel(module, eos_tokens(folder, module.config), folder, attached), name


def _refuse_what_it_lacks(config: Any, settings: Settings) -> None:
    model_type = config.model_type
    family = FAMILIES[model_type]
    if family.needs_plain_weights:
        _refuse(settings, ("quantization", "lora_adapters", "lora_root"), model_type)
    if family.is_hybrid:
        names = ("speculative_config", "enable_attention_dp", "connector_module")
        _refuse(settings, names, f"{model_type}, whose layers keep recurrent state")
    if model_type == gemma4.MODEL_TYPE:
        _refuse(settings, ("speculative_config", "connector_module"), "Gemma 4, whose layers differ in their KV")
        if config.enable_moe_block:
            _refuse(settings, ("quantization", "enable_attention_dp"), "Gemma 4's mixture of experts")


def _refuse(settings: Settings, names: tuple[str, ...], model: str) -> None:
    for name in names:
        if getattr(settings.kv_connector_config if name == "connector_module" else settings, name, None):
            raise ConfigError(f"{name} is not supported with {model}")
