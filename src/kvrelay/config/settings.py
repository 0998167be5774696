"""Everything that can be set on one server."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from kvrelay.pool.config import KvConnectorConfig, Protocol
from kvrelay.system.section import AnyCase, Section, Size, UserPath

ReusePolicy = Annotated[Literal["all_reusable", "per_request", "per_conversation"], AnyCase]
CapacityPolicy = Annotated[Literal["max_utilization", "guaranteed_no_evict"], AnyCase]
RESPONSE_STORE_BYTES = 256 << 20
SHUTDOWN_TIMEOUT_S = 120
MAX_SHUTDOWN_TIMEOUT_S = 86400
MAX_ADAPTERS = 64
MAX_RANK = 512
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _only(allowed: object, feature: str) -> BeforeValidator:
    """For a key that other servers' files carry, at the one value that means "off"."""

    def check(value: object) -> object:
        if value != allowed:
            raise ValueError(f"{feature} is not supported")
        return value

    return BeforeValidator(check)


def _in_full(dtype: object) -> object:
    return _DTYPE_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype


def _as_kv_dtype(dtype: object) -> object:
    return "fp8" if dtype == "fp8_e4m3" else _in_full(dtype)


def _a_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"it must be auto, cpu, cuda or cuda:N, not {name!r}")
    return name


def _a_collector(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", url):
        raise ValueError("it must be the URL of a collector's OTLP/HTTP port, such as http://localhost:4318")
    return url


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _named(adapters: dict[str, Path]) -> dict[str, Path]:
    if any(not name or name != name.strip() for name in adapters):
        raise ValueError("an adapter's name may not be empty, nor begin or end with a space")
    return adapters


class BlockReuseConfig(Section):
    policy: ReusePolicy = "all_reusable"
    max_num_turns: Annotated[int, Field(ge=1, le=64)] = 1


class KvCacheConfig(Section):
    dtype: Annotated[
        Literal["auto", "fp8", "float32", "bfloat16", "float16"], BeforeValidator(_as_kv_dtype), AnyCase
    ] = "auto"
    enable_block_reuse: bool = True
    tokens_per_block: Annotated[int, Field(ge=1, le=4096)] = 32
    max_tokens: PositiveInt | None = None
    max_gpu_total_bytes: Size | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] = 0.9
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    enable_partial_reuse: bool = True
    host_cache_size: Size = 0
    disk_cache_size: Size = 0
    disk_cache_path: UserPath | None = None
    block_reuse_config: BlockReuseConfig = BlockReuseConfig()

    @model_validator(mode="after")
    def _tiers_can_work(self) -> Self:
        if self.disk_cache_size and self.disk_cache_path is None:
            raise ValueError("disk_cache_size needs disk_cache_path")
        if self.has_tiers and not self.enable_block_reuse:
            raise ValueError("host_cache_size and disk_cache_size need enable_block_reuse")
        return self

    @property
    def has_tiers(self) -> bool:
        return bool(self.host_cache_size or self.disk_cache_size)


class SchedulerConfig(Section):
    capacity_scheduler_policy: CapacityPolicy = "max_utilization"
    enable_prefix_aware_scheduling: bool = True


class SpeculativeConfig(Section):
    decoding_type: Annotated[str, AnyCase]
    """Checked against the checkpoints, once their metadata has been read."""
    speculative_model: str | None = None
    max_draft_len: Annotated[int, Field(ge=1, le=8)] = 3


class CacheTransceiverConfig(Section):
    backend: Annotated[Literal["mooncake", "default"], AnyCase] = "mooncake"
    kv_transfer_timeout_ms: PositiveInt = 60000
    local_hostname: str | None = None
    protocol: Protocol = "tcp"
    device_name: str | None = None


class KvEventsConfig(Section):
    """The keys are vLLM's."""

    enable_kv_cache_events: bool = False
    publisher: Annotated[Literal["zmq", "null"], AnyCase] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    replay_endpoint: str | None = None
    buffer_steps: PositiveInt = 10_000
    hwm: Annotated[int, Field(ge=1, le=1 << 30)] = 100_000
    max_queue_size: PositiveInt = 100_000
    topic: str = ""


class Settings(Section):
    model: str
    revision: Annotated[str, Field(min_length=1)] | None = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_in_full), AnyCase] = "auto"
    device: Annotated[str, AfterValidator(_a_device), AnyCase] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], AnyCase] = "auto"
    quantization: Annotated[Literal["fp8"], AnyCase] | None = None
    enforce_eager: bool = False
    max_batch_size: PositiveInt = 256
    max_num_tokens: PositiveInt = 8192
    max_seq_len: PositiveInt | None = None
    max_queued_requests: PositiveInt = 8192
    enable_chunked_prefill: bool = True
    require_cache_salt: bool = False
    response_store_size: Size = RESPONSE_STORE_BYTES
    shutdown_timeout: Annotated[float, Field(ge=0, le=MAX_SHUTDOWN_TIMEOUT_S)] = SHUTDOWN_TIMEOUT_S
    otlp_traces_endpoint: Annotated[str, AfterValidator(_a_collector)] | None = None
    tensor_parallel_size: Annotated[int, Field(ge=1, le=64)] = 1
    moe_expert_parallel_size: Annotated[int, AfterValidator(lambda size: 1 if size == -1 else size)] = 1
    """To TensorRT-LLM, -1 leaves it to the engine."""
    pipeline_parallel_size: Annotated[int, _only(1, "pipeline parallelism")] = 1
    context_parallel_size: Annotated[int, _only(1, "context parallelism")] = 1
    enable_attention_dp: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    kv_events_config: KvEventsConfig = KvEventsConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    kv_connector_config: KvConnectorConfig | None = None
    speculative_config: SpeculativeConfig | None = None
    cache_transceiver_config: CacheTransceiverConfig | None = None
    lora_adapters: Annotated[dict[str, UserPath], AfterValidator(_named)] = Field(default_factory=dict)
    lora_root: UserPath | None = None
    max_loras: Annotated[int, Field(ge=1, le=MAX_ADAPTERS)] = 4
    max_lora_rank: Annotated[int, Field(ge=1, le=MAX_RANK)] = 16
    lora_target_modules: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    chat_template: UserPath | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    allowed_media_hosts: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()

    @property
    def lora_slots(self) -> int:
        """With one to spare, so that an adapter is not given up before its replacement has been read."""
        return self.max_loras + 1

    @model_validator(mode="after")
    def _adapters_have_room(self) -> Self:
        if self.lora_root and len(self.lora_adapters) > self.max_loras:
            raise ValueError(f"there are {len(self.lora_adapters)} lora_adapters, and max_loras is {self.max_loras}")
        for name in ("max_loras", "max_lora_rank", "lora_target_modules") if self.lora_root is None else ():
            if getattr(self, name) != Settings.model_fields[name].default:
                raise ValueError(f"{name} sizes the room for adapters that are loaded later, so it needs lora_root")
        return self

    @model_validator(mode="after")
    def _experts_are_on_one_rank_or_all(self) -> Self:
        if self.moe_expert_parallel_size not in (1, self.tensor_parallel_size):
            raise ValueError("moe_expert_parallel_size must be 1, or the same as tensor_parallel_size")
        return self
