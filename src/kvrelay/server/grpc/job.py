"""Reads a `GenerateRequest`. Where the protocol leaves a meaning open, it is the one that TensorRT-LLM gives."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError
from smg_grpc_proto.generated.trtllm_service_pb2 import GenerateRequest, GuidedDecodingParams

from kvrelay.core.messages import Ready
from kvrelay.core.retention import Retention
from kvrelay.core.sampling import MAX_STOP_STRINGS, MAX_TOKEN_LIST, SamplingParams
from kvrelay.errors import ContextLengthError, RequestError
from kvrelay.frontend.choices import MAX_N, check_prompt_scores
from kvrelay.frontend.formats.grammars import (
    MAX_GRAMMAR_CHARS,
    ebnf_lark,
    json_grammar,
    lark_grammar,
    parse_schema,
    regex_grammar,
)
from kvrelay.frontend.frontend import CacheOptions, Extras
from kvrelay.frontend.sampling_defaults import SamplingDefaults
from kvrelay.server.fields import RetentionFields
from kvrelay.server.grpc.unsupported import refuse_unsupported

MAX_ID_CHARS = 1024
MAX_RETENTION_CHARS = 16 * 1024
_BAN = -100.0
_RANDOM_SEED = 2**64 - 1
"""What a client's -1 becomes in the unsigned field."""
_SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "min_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

FIELD_NAMES = {
    "prompt": "tokenized.input_token_ids",
    "cache_salt": "cache_salt_id",
    "grammar": "guided_decoding",
    "adapter": "lora_config.task_id",
    "logit_bias": "embedding_bias or bad_token_ids",
}
"""What the protocol calls the fields that errors name."""


@dataclass(frozen=True, slots=True)
class Job:
    prompt: list[int]
    params: SamplingParams
    cache: CacheOptions
    extras: Extras
    num_sequences: int


def read_job(request: GenerateRequest, info: Ready, defaults: SamplingDefaults) -> Job:
    """Slow if the request has a grammar."""
    refuse_unsupported(request)
    _check_sizes(request, info)
    salt = str(request.cache_salt_id) if request.HasField("cache_salt_id") else None
    adapter = str(request.lora_config.task_id) if request.HasField("lora_config") else None
    job = Job(
        prompt=list(request.tokenized.input_token_ids),
        params=_sampling_params(request, info, defaults),
        cache=CacheOptions(salt, retention=_retention(request.kv_cache_retention.config_json)),
        extras=Extras(adapter=adapter),
        num_sequences=request.sampling_config.num_return_sequences or 1,
    )
    check_prompt_scores(job.num_sequences * len(job.prompt), job.params)
    return job


def _check_sizes(request: GenerateRequest, info: Ready) -> None:
    """Before any list is unpacked into Python objects, which take many times the memory."""
    if (length := len(request.tokenized.input_token_ids)) >= info.max_seq_len:
        raise ContextLengthError.of("prompt", info.max_seq_len, f"{length} prompt tokens and 1 to generate")
    limits: list[tuple[str, Sized, int, str]] = [
        ("request_id", request.request_id, MAX_ID_CHARS, "characters"),
        ("num_return_sequences", range(request.sampling_config.num_return_sequences), MAX_N, "sequences"),
        ("stop", request.stop, MAX_STOP_STRINGS, "strings"),
        ("stop_token_ids", request.stop_token_ids, MAX_TOKEN_LIST, "tokens"),
        ("bad_token_ids", request.bad_token_ids, MAX_TOKEN_LIST, "tokens"),
        ("grammar", request.guided_decoding.guide, MAX_GRAMMAR_CHARS, "characters"),
        ("kv_cache_retention", request.kv_cache_retention.config_json, MAX_RETENTION_CHARS, "characters"),
    ]
    for field, value, limit, unit in limits:
        if len(value) > limit:
            raise RequestError(field, f"{len(value)} {unit} are more than the limit of {limit}")


def _sampling_params(request: GenerateRequest, info: Ready, defaults: SamplingDefaults) -> SamplingParams:
    given = _given(request.sampling_config, *_SAMPLING_FIELDS)
    if not (given.keys() & {"temperature", "top_k", "top_p"} or defaults.asks_for_draws):
        given["temperature"] = 0.0
    if given.get("seed") == _RANDOM_SEED:
        del given["seed"]
    # A gateway fills in a max_tokens of its own, knowing nothing of the context. So it is a limit and not a claim.
    fits = len(request.tokenized.input_token_ids) + request.max_tokens <= info.max_seq_len
    return SamplingParams(
        max_tokens=request.max_tokens if fits else None,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        logit_bias=_bias(request.embedding_bias, info.vocab_size) | dict.fromkeys(request.bad_token_ids, _BAN),
        grammar=_grammar(request.guided_decoding) if request.HasField("guided_decoding") else None,
        **given,
        **_given(request.output_config, "logprobs", "prompt_logprobs"),
    )


def _given(message: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names if message.HasField(name)}


def _bias(dense: Any, vocab_size: int) -> dict[int, float]:
    if len(dense) not in (0, vocab_size):
        raise RequestError("embedding_bias", f"it has {len(dense)} values for a vocabulary of {vocab_size}")
    values = np.maximum(np.asarray(dense), _BAN)
    tokens = np.flatnonzero(values)
    if len(tokens) > MAX_TOKEN_LIST:
        raise RequestError("embedding_bias", f"at most {MAX_TOKEN_LIST} of its values may be other than 0")
    return dict(zip(tokens.tolist(), values[tokens].tolist(), strict=True))


def _grammar(guided: GuidedDecodingParams) -> str:
    match guided.guide_type:
        case GuidedDecodingParams.GUIDE_TYPE_JSON:
            return json_grammar(None)
        case GuidedDecodingParams.GUIDE_TYPE_JSON_SCHEMA:
            return json_grammar(parse_schema(guided.guide))
        case GuidedDecodingParams.GUIDE_TYPE_REGEX:
            return regex_grammar(guided.guide)
        case GuidedDecodingParams.GUIDE_TYPE_EBNF_GRAMMAR:
            return lark_grammar(ebnf_lark(guided.guide))
        case GuidedDecodingParams.GUIDE_TYPE_STRUCTURAL_TAG:
            raise RequestError("grammar", "structural tags are not supported")
    raise RequestError("grammar", "guide_type must be JSON, JSON_SCHEMA, REGEX or EBNF_GRAMMAR")


def _retention(text: str) -> Retention | None:
    try:
        return RetentionFields.model_validate_json(text).retention() if text else None
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise RequestError(
            ".".join(["kv_cache_retention.config_json", *map(str, fault["loc"])]), fault["msg"]
        ) from None
