"""Lets a settings file that was written for TensorRT-LLM be used as it is, or says what stands in the way."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Lacking:
    """A feature that we do not have."""

    feature: str
    off: tuple[object, ...] = (False, {}, [])
    """The values, besides null, that do not ask for it. False is also 0."""
    instead: str = ""

    def is_asked_for(self, value: object) -> bool:
        return value is not None and (value.strip().lower() if isinstance(value, str) else value) not in self.off

    @property
    def refusal(self) -> str:
        return f"{self.feature} is not supported" + (f"; {self.instead}" if self.instead else "")


RENAMED = {
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
    "speculative_config.num_nextn_predict_layers": "speculative_config.max_draft_len",
}

_DRAFT_TREE = Lacking("drafting a tree")
_KV_EVENTS = Lacking("this way to ask for cache events", instead="use kv_events_config, at the top level")

LACKING = {
    "backend": Lacking("a backend other than pytorch", off=("pytorch",)),
    "batched_logits_processor": Lacking("a logits processor"),
    "checkpoint_format": Lacking("a checkpoint format other than HF", off=("hf",)),
    "cp_config": Lacking("context parallelism"),
    "custom_tokenizer": Lacking("a tokenizer other than the model's"),
    "decoding_config": Lacking("this older form of speculative decoding", instead="use speculative_config"),
    "env_overrides": Lacking("setting the environment from a file"),
    "force_dynamic_quantization": Lacking("this way to ask for quantization", instead="use quantization: fp8"),
    "gather_generation_logits": Lacking("returning logits", instead="ask for logprobs"),
    "lora_config": Lacking("loading adapters by request", instead="name them in lora_adapters, or set lora_root"),
    "max_beam_width": Lacking("beam search", off=(1,)),
    "mm_encoder_only": Lacking("serving a vision encoder alone"),
    "model_kwargs": Lacking("changing the model's config", instead="edit a copy of its config.json"),
    "moe_cluster_parallel_size": Lacking("cluster parallelism", off=(1, -1), instead="use moe_expert_parallel_size"),
    "orchestrator_type": Lacking("an orchestrator", instead="start ranks on several hosts with torchrun"),
    "pp_partition": Lacking("pipeline parallelism"),
    "quant_config": Lacking("this way to ask for quantization", instead="use quantization: fp8"),
    "sleep_config": Lacking("sleeping"),
    "sparse_attention_config": Lacking("sparse attention"),
    "tokenizer": Lacking("a tokenizer other than the model's"),
    "tokenizer_revision": Lacking("a tokenizer other than the model's", off=("main",), instead="use revision"),
    "kv_cache_config.cross_kv_cache_fraction": Lacking("cross-attention"),
    "kv_cache_config.event_buffer_max_size": _KV_EVENTS,
    "kv_cache_config.kv_events_config": _KV_EVENTS,
    "kv_cache_config.max_attention_window": Lacking("a window other than the model's"),
    "kv_cache_config.sink_token_length": Lacking("keeping sink tokens"),
    "kv_cache_config.use_kv_cache_manager_v2": Lacking("cache manager V1", off=(True, "true", "auto")),
    "kv_cache_config.use_uvm": Lacking("a cache in unified memory", instead="use host_cache_size"),
    "speculative_config.acceptance_length_threshold": Lacking("switching speculation off by its acceptance"),
    "speculative_config.draft_len_schedule": Lacking("a draft length for each batch size"),
    "speculative_config.eagle3_layers_to_capture": Lacking("choosing the layers that the draft reads"),
    "speculative_config.eagle3_model_arch": Lacking("a draft architecture other than llama3", off=("llama3",)),
    "speculative_config.eagle_choices": _DRAFT_TREE,
    "speculative_config.max_concurrency": Lacking("switching speculation off by the batch size"),
    "speculative_config.use_dynamic_tree": _DRAFT_TREE,
    "speculative_config.use_relaxed_acceptance_for_thinking": Lacking(
        "accepting drafts that the model would not choose"
    ),
}

# These tune TensorRT-LLM's own machinery, or switch on what is always on here.
_IGNORED_BY_SECTION = {
    "": """
        allreduce_strategy attention_dp_config attn_backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
        batch_wait_timeout_ms cuda_graph_config disable_flashinfer_sampling disable_overlap_scheduler enable_autotuner
        enable_energy_metrics enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker
        enable_lm_head_tp_in_adp enable_lora enable_min_latency enable_tqdm garbage_collection_gen0_threshold
        gpus_per_node guided_decoding_backend iter_perf_stats_interval iter_stats_max_iterations max_input_len
        max_stats_len moe_config moe_tensor_parallel_size num_postprocess_workers nvfp4_gemm_config peft_cache_config
        perf_metrics_max_requests postprocess_tokenizer_dir print_iter_log
        request_stats_max_iterations return_perf_metrics sampler_force_async_worker sampler_type skip_tokenizer_init
        stream_interval tokenizer_mode torch_compile_config trust_remote_code use_cute_dsl_blockscaling_bmm
        use_cute_dsl_blockscaling_mm
    """,
    "kv_cache_config.": """
        attention_dp_events_gather_period_ms cold_tier_offload_min_priority copy_on_partial_reuse disk_io_threads
        enable_swa_scratch_reuse host_cache_bind_to_gpu_numa_node iteration_stats_interval mamba_ssm_cache_dtype
        mamba_ssm_philox_rounds mamba_ssm_stochastic_rounding mamba_state_cache_interval mamba_state_config
        max_util_for_resume onboard_blocks pool_ratio secondary_offload_min_priority
    """,
    "scheduler_config.": "context_chunking_policy dynamic_batch_config use_python_scheduler",
    "speculative_config.": """
        acceptance_window allow_advanced_sampling dynamic_tree_max_topK eagle3_one_model max_total_draft_tokens
        mtp_eagle_one_model num_eagle_layers relaxed_delta relaxed_topk use_mtp_vanilla
    """,
    "cache_transceiver_config.": """
        agent_bounce_params kv_cache_bounce_size_mb kv_transfer_sender_future_timeout_ms max_tokens_in_buffer
        transceiver_runtime
    """,
}
IGNORED = [section + key for section, keys in _IGNORED_BY_SECTION.items() for key in keys.split()]


def translate(data: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with TensorRT-LLM's own keys renamed or taken out. Any other key is left for the settings to judge."""
    top = {key: dict(value) if isinstance(value, Mapping) else value for key, value in data.items()}
    ignored, refusals = [], []
    for name in (*IGNORED, *LACKING, *RENAMED):
        heading, _, key = name.rpartition(".")
        section = top.get(heading) if heading else top
        if not isinstance(section, dict) or key not in section:
            continue
        value = section.pop(key)
        if name in RENAMED:
            _set(top, name, value)
        elif name in LACKING and LACKING[name].is_asked_for(value):
            refusals.append(f"{name}: {LACKING[name].refusal}")
        else:
            ignored.append(name)
    if refusals:
        raise ConfigError("\n".join(refusals))
    if ignored:
        log.info("these TensorRT-LLM settings have no effect here: %s", ", ".join(sorted(ignored)))
    return top


def _set(top: dict[str, Any], old_name: str, value: object) -> None:
    heading, _, key = RENAMED[old_name].partition(".")
    if top.get(heading) is None:
        top[heading] = {}
    section = top[heading]
    if value is None or not isinstance(section, dict):  # the settings will refuse such a section
        return
    if section.get(key) not in (None, value):
        raise ConfigError(f"{old_name} is another name for {RENAMED[old_name]}, and the two differ")
    section[key] = value
