"""`kvrelay serve`."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from kvrelay.cli.options import CONFIG_HELP, ApiKey, Device, Dtype, Host, KvCacheDtype, LoadFormat, Port
from kvrelay.system.signals import interrupt_on_signals
from kvrelay.system.torchrun import launch_of_this_process

_FACTORS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_CACHE_FLAGS = {
    "block_size": "tokens_per_block",
    "enable_prefix_caching": "enable_block_reuse",
    "gpu_memory_utilization": "gpu_memory_utilization",
}
"""Their names in `kv_cache_config`."""
_SWITCHES = ("enable_attention_dp", "enforce_eager")
"""These flags can only turn something on."""


class GrpcProtocol(StrEnum):
    SMG = "smg"
    OPENENGINE = "openengine"


def _tokens(*names: str, help: str) -> Any:
    return Option(*names, parser=_parse_tokens, metavar="COUNT", help=f"{help} 8k is 8,000, and 8K is 8,192.")


def _parse_tokens(text: str) -> int:
    """As vLLM reads a count."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+(?=[km]))?)([kKmM]?)", text.strip())):
        raise BadParameter(f"{text!r} is not a number of tokens, such as 8192 or 8K")
    return int(Decimal(match[1]) * _FACTORS[match[2]])


def serve(
    model: Annotated[str, Argument(help="A name on the Hugging Face hub, or a folder.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    grpc: Annotated[bool, Option("--grpc", help="Serve gRPC in place of HTTP.")] = False,
    grpc_protocol: Annotated[
        GrpcProtocol | None, Option(case_sensitive=False, help="Which one: smg by default. Implies --grpc.")
    ] = None,
    config: Annotated[
        Path | None, Option("--config", "--extra-llm-api-options", metavar="FILE", help=CONFIG_HELP)
    ] = None,
    pool: Annotated[str | None, Option(help="dir://FOLDER, or Mooncake's file://MANIFEST or HOST:PORT.")] = None,
    pool_disk: Annotated[
        str | None, Option(metavar="FOLDER", help="A folder on a disk, which keeps what the pool's memory evicts.")
    ] = None,
    role: Annotated[str | None, Option(help="both (the default), producer, consumer or capacity.")] = None,
    segment_size: Annotated[str | None, Option(metavar="SIZE", help="Memory to lend to a Mooncake pool.")] = None,
    dtype: Dtype = None,
    kv_cache_dtype: KvCacheDtype = None,
    device: Device = None,
    load_format: LoadFormat = None,
    quantization: Annotated[
        str | None, Option("--quantization", "-q", help="fp8 rounds a plain checkpoint's layers as they load.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of MODEL on the hub.")] = None,
    served_model_name: Annotated[str | None, Option(help="The name that clients ask for. By default, MODEL.")] = None,
    api_key: ApiKey = None,
    tensor_parallel_size: Annotated[
        int | None,
        Option(
            "--tensor-parallel-size",
            "--tp-size",
            "-tp",
            help="How many ranks to run, one on each GPU. They split every layer between them.",
        ),
    ] = None,
    moe_expert_parallel_size: Annotated[
        int | None,
        Option(
            "--moe-expert-parallel-size", "--ep-size", help="1, or the number of ranks for each to keep whole experts."
        ),
    ] = None,
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", help="Set --ep-size to the number of ranks.")
    ] = False,
    enable_attention_dp: Annotated[
        bool, Option("--enable-attention-dp", help="Give each rank its own requests and its own cache.")
    ] = False,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=FOLDER", help="A LoRA adapter, which clients ask for as the model NAME. Repeatable."),
    ] = None,
    lora_root: Annotated[
        str | None, Option(metavar="FOLDER", help="Let clients load and unload adapters that lie under this folder.")
    ] = None,
    max_loras: Annotated[int | None, Option(help="With --lora-root, the most adapters at a time.")] = None,
    max_lora_rank: Annotated[int | None, Option(help="With --lora-root, the highest rank of an adapter.")] = None,
    max_batch_size: Annotated[
        int | None, Option("--max-batch-size", "--max-num-seqs", help="The most requests in one step.")
    ] = None,
    max_num_tokens: Annotated[
        int | None, _tokens("--max-num-tokens", "--max-num-batched-tokens", help="The most tokens in one step.")
    ] = None,
    max_seq_len: Annotated[
        int | None, _tokens("--max-seq-len", "--max-model-len", help="The most tokens in a prompt and its reply.")
    ] = None,
    block_size: Annotated[int | None, Option(help="The tokens in one block of the cache.")] = None,
    enable_prefix_caching: Annotated[
        bool | None, Option(help="Keep KV on the device between requests, as is the default.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, Option("--enable-auto-tool-choice", help="Has no effect, since a model may always choose a tool.")
    ] = False,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of the device's whole memory that the model and its cache may take.")
    ] = None,
    free_gpu_memory_fraction: Annotated[
        float | None,
        Option(
            "--free-gpu-memory-fraction",
            "--kv-cache-free-gpu-memory-fraction",
            help="The share of free memory that the cache may take.",
        ),
    ] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="A Jinja chat template, in place of the model's own.")
    ] = None,
    tool_call_parser: Annotated[
        str | None, Option(metavar="NAME", help="The format of tool calls. By default, the template tells.")
    ] = None,
    reasoning_parser: Annotated[
        str | None, Option(metavar="NAME", help="The format of reasoning. By default, the template tells.")
    ] = None,
    otlp_traces_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send traces to this OpenTelemetry collector, by OTLP over HTTP.")
    ] = None,
    kv_events_config: Annotated[
        Any,
        Option(metavar="JSON", parser=json.loads, help="Publish the cache's changes, with vLLM's keys."),
    ] = None,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Use neither fused layers nor CUDA graphs.")] = False,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    _serve(**locals())


def _serve(
    *,
    host: str,
    port: int,
    grpc: bool,
    grpc_protocol: GrpcProtocol | None,
    served_model_name: str | None,
    api_key: str | None,
    **flags: Any,
) -> None:
    """`flags` are those that make the settings."""
    overrides, protocol = _as_settings(flags), grpc_protocol or (GrpcProtocol.SMG if grpc else None)
    with suppress(KeyboardInterrupt):  # a signal during start-up is a clean stop too
        interrupt_on_signals()
        from kvrelay.config.load import load_settings

        settings = load_settings(**overrides)
        launch = launch_of_this_process()
        if launch and launch.rank:  # torchrun runs the same command for every rank, and only rank 0 serves
            from kvrelay.engine.runtime.rank_process import follow

            follow(settings, launch)
        from kvrelay.server import run

        run.serve(settings, host, port, served_model_name or flags["model"], api_key, grpc=protocol)


def _as_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """A flag sets the setting of its own name, unless it is listed here. None leaves a setting to the file."""
    settings = dict(flags)
    del settings["enable_auto_tool_choice"]
    settings["lora_adapters"] = _parse_adapters(settings.pop("lora") or []) or None
    cache = {name: value for flag, name in _CACHE_FLAGS.items() if (value := settings.pop(flag)) is not None}
    return settings | {"kv_cache_config": cache or None} | {flag: flags[flag] or None for flag in _SWITCHES}


def _parse_adapters(flags: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, folder = (part.strip() for part in flag.partition("="))
        if not name or not folder:
            raise BadParameter(f"{flag!r} is not NAME=FOLDER", param_hint="--lora")
        if name in adapters:
            raise BadParameter(f"the name {name!r} is given twice", param_hint="--lora")
        adapters[name] = folder
    return adapters
