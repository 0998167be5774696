"""Reads the pool's settings from vLLM's, and refuses a set-up in which the pool could not stay right."""

from vllm.config import VllmConfig

from kvrelay.config.load import load_pool_settings
from kvrelay.errors import ConfigError
from kvrelay.pool.config import FolderStoreConfig, MooncakeStoreConfig

_ROLES = {"kv_both": "both", "kv_producer": "producer", "kv_consumer": "consumer"}
_LOAD_TIMEOUT_MS = 1500
"""Less than in our own engine, which computes a request's prompt while its load is late. vLLM cannot."""


def pool_settings(config: VllmConfig) -> FolderStoreConfig | MooncakeStoreConfig:
    transfer = config.kv_transfer_config
    defaults = {"role": _ROLES[transfer.kv_role], "load_timeout_ms": _LOAD_TIMEOUT_MS}
    pool = load_pool_settings(defaults | transfer.kv_connector_extra_config)
    # vLLM keeps a freed block from a load while a step still writes to it, but only if it knows that there are loads.
    if (pool.loads and not transfer.is_kv_consumer) or (pool.saves and not transfer.is_kv_producer):
        raise ConfigError(f"role {pool.role!r} does more than kv_role {transfer.kv_role!r} allows")
    if isinstance(pool, MooncakeStoreConfig) and not pool.stage_through_host:
        raise ConfigError("stage_through_host: false is not supported in vLLM, whose pages are not one run of bytes")
    return pool


def check_supported(config: VllmConfig) -> None:
    parallel = config.parallel_config
    refused = {
        f"the device {config.device_config.device_type}": config.device_config.device_type not in ("cpu", "cuda"),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "the external_launcher executor": parallel.distributed_executor_backend == "external_launcher",
        "a diffusion model": config.model_config.is_diffusion,
        "a draft head that reads several tokens ahead": config.num_prefill_lookahead_tokens > 1,
    }
    for name, is_used in refused.items():
        if is_used:
            raise ConfigError(f"KvRelayConnector does not support {name}")
