"""What the information calls tell a client."""

import time

from openengine.v1 import model_pb2, server_pb2

from kvrelay import __version__
from kvrelay.core.sampling import MAX_LOGPROBS
from kvrelay.frontend.choices import MAX_N
from kvrelay.frontend.text.tokenizer import has_tokenizer
from kvrelay.server.grpc.openengine.sessions import connector_info
from kvrelay.server.grpc.served import Served

_SCHEMA_REVISION, _SCHEMA_RELEASE = 1, "v0.1.0"
_GUIDES = ("JSON_SCHEMA", "REGEX", "EBNF_GRAMMAR", "CHOICE", "JSON_OBJECT")


def server_info(served: Served, instance_id: str) -> server_pb2.ServerInfo:
    settings, info = served.settings, served.frontend.info
    return server_pb2.ServerInfo(
        engine_name="kvrelay",
        engine_version=__version__,
        # A server that hands off takes whichever role a request gives it.
        engine_role="ENGINE_ROLE_UNSPECIFIED" if settings.cache_transceiver_config else "ENGINE_ROLE_AGGREGATED",
        instance_id=instance_id,
        supported_models=[served.model_name],
        parallelism=server_pb2.ParallelismInfo(
            tensor_parallel_size=settings.tensor_parallel_size,
            pipeline_parallel_size=1,
            data_parallel_size=1,
            data_parallel_rank=0,
            data_parallel_start_rank=0,
            decode_context_parallel_size=1,
        ),
        kv_connector=connector_info(served),
        schema_revision=_SCHEMA_REVISION,
        minimum_client_revision=_SCHEMA_REVISION,
        schema_release=_SCHEMA_RELEASE,
        capacity=server_pb2.DeploymentCapacity(
            kv_block_size=info.tokens_per_block,
            total_kv_blocks=_total_blocks(served),
            max_running_requests=settings.max_batch_size,
            max_batched_tokens=settings.max_num_tokens,
            max_loras=settings.max_loras if settings.lora_root else None,
        ),
    )


def model_info(served: Served) -> model_pb2.ModelInfo:
    frontend, settings = served.frontend, served.settings
    reads_text = has_tokenizer(frontend.folder)
    logprobs = model_pb2.LogprobCapabilities(
        supported=True, candidate_selection_modes=["CANDIDATE_TOKEN_SELECTION_MODE_TOP_N"], max_top_n=MAX_LOGPROBS
    )
    guides = [f"GUIDED_DECODING_MODE_{name}" for name in _GUIDES if reads_text]
    return model_pb2.ModelInfo(
        model_id=settings.model,
        served_model_name=served.model_name,
        max_context_length=frontend.info.max_seq_len,
        supports_text_input=reads_text,
        supports_token_ids_input=True,
        generation=model_pb2.GenerationCapabilities(
            prompt_logprobs=logprobs,
            output_logprobs=logprobs,
            guided_decoding={"supported": reads_text, "modes": guides},
            max_num_sequences=MAX_N,
            supports_priority=False,
            supports_stop_in_output=True,
            supports_cache_salt=True,
            supports_prefix_cache_bypass=False,
        ),
        supports_lora=settings.lora_root is not None,  # true promises LoadLora and UnloadLora too
        supports_multimodal=frontend.prompts.reads_images,
        reasoning_parser=settings.reasoning_parser,
        tool_call_parser=settings.tool_call_parser,
    )


def load_info(served: Served, instance_id: str, *, per_rank: bool) -> server_pb2.LoadInfo:
    metrics, total = served.frontend.engine.metrics(), _total_blocks(served)
    load = {
        "running_requests": int(metrics["requests_running"]),
        "queued_requests": int(metrics["requests_waiting"]),
        # With several layer groups, a block has several pages.
        "used_kv_blocks": round(total * metrics["pages_in_use"] / (metrics["pages_capacity"] or 1)),
        "total_kv_blocks": total,
    }
    return server_pb2.LoadInfo(
        instance_id=instance_id,
        timestamp_unix_nanos=time.time_ns(),
        active_kv_sessions=int(metrics["handoffs_held"]),
        ranks=[{"data_parallel_rank": 0, **load}] * per_rank,
        **load,
    )


def _total_blocks(served: Served) -> int:
    return served.frontend.info.cache_tokens // served.frontend.info.tokens_per_block
