"""Reads a `GenerateRequest`. Where the protocol leaves a meaning open, it is the one that TensorRT-LLM gives."""

from typing import Any

import numpy as np
from pydantic import ValidationError
from smg_grpc_proto.generated.trtllm_service_pb2 import GenerateRequest, GuidedDecodingParams

from kvrelay.core.messages import Ready
from kvrelay.core.retention import Retention
from kvrelay.core.sampling import MAX_STOP_STRINGS, MAX_TOKEN_LIST, SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.choices import MAX_N, check_prompt_scores, expand_choices
from kvrelay.frontend.formats.grammars import (
    MAX_GRAMMAR_CHARS,
    ebnf_lark,
    json_grammar,
    lark_grammar,
    parse_schema,
    regex_grammar,
)
from kvrelay.frontend.frontend import CacheOptions, Extras, Job
from kvrelay.frontend.sampling_defaults import SamplingDefaults
from kvrelay.server.fields import RetentionFields
from kvrelay.server.grpc.fields import MAX_ID_CHARS, Limit, check_sizes, given_fields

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

_BEAMS = "beam search"
_DECAY = "top-p decay"
# Refused, and never ignored. By full name: the feature that each asks for, and the values that leave it off.
_UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "bad": ("banning words, other than by bad_token_ids,", ()),
    "lookahead_config": ("lookahead decoding", ()),
    "prompt_tuning_config": ("prompt tuning", ()),
    "disaggregated_params.request_type": ("a hand-off over gRPC", ()),
    "disaggregated_params.context_phase_params": ("a hand-off over gRPC", ()),
    "kv_cache_retention.policy": ("a named retention policy", ()),
    "lora_config.weights": ("sending an adapter with a request", ()),
    "lora_config.config_json": ("sending an adapter with a request", ()),
    "multimodal_input.image_data": ("an image over gRPC", ()),
    "output_config.return_context_logits": ("returning logits", ()),
    "output_config.return_generation_logits": ("returning logits", ()),
    "output_config.return_encoder_output": ("returning an encoder's output", ()),
    "sampling_config.beam_width": (_BEAMS, (1,)),
    "sampling_config.beam_width_array": (_BEAMS, ()),
    "sampling_config.beam_search_diversity_rate": (_BEAMS, (0,)),
    "sampling_config.early_stopping": (_BEAMS, (0, 1)),
    "sampling_config.length_penalty": (_BEAMS, (0, 1)),
    "sampling_config.no_repeat_ngram_size": ("banning repeated n-grams", (0,)),
    "sampling_config.prompt_ignore_length": ("exempting the prompt from penalties", (0,)),
    "sampling_config.top_p_decay": (_DECAY, (1,)),
    "sampling_config.top_p_min": (_DECAY, ()),
    "sampling_config.top_p_reset_ids": (_DECAY, (-1,)),
    "tokenized.query_token_ids": ("star attention", ()),
}


def read_jobs(request: GenerateRequest, info: Ready, defaults: SamplingDefaults) -> list[Job]:
    """One for each sequence. Slow if the request has a grammar."""
    _refuse_unsupported(request)
    check_sizes(request.tokenized.input_token_ids, info, _limits(request))
    salt = str(request.cache_salt_id) if request.HasField("cache_salt_id") else None
    adapter = str(request.lora_config.task_id) if request.HasField("lora_config") else None
    job = Job(
        list(request.tokenized.input_token_ids),
        _sampling_params(request, info, defaults),
        CacheOptions(salt, retention=_retention(request.kv_cache_retention.config_json)),
        Extras(adapter=adapter),
    )
    n = request.sampling_config.num_return_sequences or 1
    check_prompt_scores(n * len(job.prompt), job.params)
    return expand_choices(job, n)


def _refuse_unsupported(message: Any, prefix: str = "") -> None:
    for field, value in message.ListFields():  # only those that were set
        name = prefix + field.name
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][1]:
            raise RequestError(name, f"{_UNSUPPORTED[name][0]} is not supported")
        if field.message_type:
            _refuse_unsupported(value, f"{name}.")


def _limits(request: GenerateRequest) -> list[Limit]:
    return [
        Limit("request_id", request.request_id, MAX_ID_CHARS, "characters"),
        Limit("num_return_sequences", range(request.sampling_config.num_return_sequences), MAX_N, "sequences"),
        Limit("stop", request.stop, MAX_STOP_STRINGS, "strings"),
        Limit("stop_token_ids", request.stop_token_ids, MAX_TOKEN_LIST, "tokens"),
        Limit("bad_token_ids", request.bad_token_ids, MAX_TOKEN_LIST, "tokens"),
        Limit("grammar", request.guided_decoding.guide, MAX_GRAMMAR_CHARS, "characters"),
        Limit("kv_cache_retention", request.kv_cache_retention.config_json, MAX_RETENTION_CHARS, "characters"),
    ]


def _sampling_params(request: GenerateRequest, info: Ready, defaults: SamplingDefaults) -> SamplingParams:
    given = given_fields(request.sampling_config, *_SAMPLING_FIELDS)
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
        **given_fields(request.output_config, "logprobs", "prompt_logprobs"),
    )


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
        field = ".".join(["kv_cache_retention.config_json", *map(str, fault["loc"])])
        raise RequestError(field, fault["msg"]) from None
