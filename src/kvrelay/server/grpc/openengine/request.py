"""Reads a `GenerateRequest`. Where the protocol leaves a meaning open, it is the one that TensorRT-LLM gives."""

import re
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from grpc import StatusCode
from openengine.v1 import generation_pb2 as pb

from kvrelay.core.request import Image
from kvrelay.core.sampling import MAX_STOP_STRINGS, MAX_TOKEN_LIST, SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.choices import MAX_N, check_prompt_scores, expand_choices
from kvrelay.frontend.formats import grammars
from kvrelay.frontend.frontend import CacheOptions, Extras, Job
from kvrelay.frontend.images.prompter import load_image_prompter
from kvrelay.frontend.images.sources import MAX_IMAGES
from kvrelay.server.grpc.calls import StatusError
from kvrelay.server.grpc.fields import Limit, check_sizes, given_fields
from kvrelay.server.grpc.openengine.sessions import ticket_of
from kvrelay.server.grpc.served import Served

T = TypeVar("T", str, bool)

_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "seed",
)
_MAX_CHOICES = 1 << 16
_PRIORITY, _RANK, _ROUTING_KEY = "openengine-priority", "openengine-target-dp-rank", "openengine-routing-key"

FIELD_NAMES = {
    **{name: f"sampling.{name}" for name in _SAMPLING_FIELDS},
    "prompt": "input",
    "max_tokens": "stopping.max_tokens",
    "min_tokens": "stopping.min_tokens",
    "stop": "stopping.conditions",
    "stop_token_ids": "stopping.conditions",
    "logprobs": "response.output_candidates",
    "prompt_logprobs": "response.prompt_candidates",
    "cache_salt": "kv.cache_salt",
    "disaggregated_params": "kv.session",
    "conversation_id": "extra.conversation_id",
    "grammar": "guided",
    "messages": "media",
}
"""What the protocol calls the fields that errors name."""


class RequestReader:
    def __init__(self, served: Served) -> None:
        self._served, self._frontend = served, served.frontend
        reads_images, hosts = self._frontend.prompts.reads_images, served.settings.allowed_media_hosts
        self._images = load_image_prompter(self._frontend.folder, hosts) if reads_images else None

    def jobs(self, request: pb.GenerateRequest) -> list[Job]:
        """One for each sequence. It blocks if the request `may_be_slow`."""
        arrived_at = time.monotonic()
        check_model(self._served, request.model)
        _refuse_unsupported(request)
        check_sizes(request.token_ids.ids, self._frontend.info, _limits(request))
        (prompt, images), params = self._prompt(request), _sampling_params(request)
        if params.max_tokens is None:
            params = self._frontend.with_default_limit(params, prompt)
        salt = given_fields(request.kv, "cache_salt").get("cache_salt")
        extras = Extras(
            adapter=self._adapter(request.lora_name),
            images=images,
            hands_off=self._hands_off(request),
            ticket=ticket_of(request.kv.session, self._served) if request.kv.HasField("session") else None,
            arrived_at=arrived_at,
        )
        job = Job(prompt, params, CacheOptions(salt, _extra(request, "conversation_id", "") or None), extras)
        check_prompt_scores(len(prompt), params)
        return expand_choices(job, 1 if extras.hands_off else num_sequences(request))

    def _prompt(self, request: pb.GenerateRequest) -> tuple[list[int], tuple[Image, ...]]:
        if not (kind := request.WhichOneof("input")):
            raise RequestError("prompt", "one of prompt and token_ids must be set")
        text = self._images.frame(request.prompt) if self._images and request.media else request.prompt
        tokens = self._frontend.prompts.encode(text) if kind == "prompt" else list(request.token_ids.ids)
        if not request.media:
            return tokens, ()
        if self._images is None:
            raise unsupported("media", "an image, for a model that reads only text,")
        return self._images.expand(tokens, list(map(_image_source, request.media)), self._frontend.info.max_seq_len)

    def _adapter(self, name: str) -> str | None:
        if name and name not in (adapters := self._frontend.adapters.current):
            raise StatusError(StatusCode.NOT_FOUND, f"lora_name: there is no adapter {name!r}, only {list(adapters)}")
        return name or None

    def _hands_off(self, request: pb.GenerateRequest) -> bool:
        kind = _extra(request, "request_type", "context_and_generation")
        if kind not in ("context_only", "context_and_generation"):
            raise RequestError("extra.request_type", "it must be context_only or context_and_generation")
        if kind == "context_only" and request.kv.HasField("session"):
            raise RequestError("extra.request_type", "a request with kv.session cannot be context_only")
        if kind == "context_only" and not self._served.settings.cache_transceiver_config:
            raise StatusError(StatusCode.FAILED_PRECONDITION, "extra.request_type: it needs cache_transceiver_config")
        return kind == "context_only"


def may_be_slow(request: pb.GenerateRequest) -> bool:
    return bool(request.HasField("prompt") or request.HasField("guided") or request.media)


def num_sequences(request: pb.GenerateRequest) -> int:
    count: int = request.sampling.num_sequences if request.sampling.HasField("num_sequences") else 1
    if not 1 <= count <= MAX_N:
        raise RequestError("sampling.num_sequences", f"it must be from 1 to {MAX_N}")
    return count


def wants_text(request: pb.GenerateRequest) -> bool:
    return _extra(request, "detokenize", True)


def check_model(served: Served, name: str) -> None:
    if name not in ("", served.model_name, served.settings.model):
        raise StatusError(StatusCode.NOT_FOUND, f"model: this server has {served.model_name!r}, and not {name!r}")


def check_metadata(metadata: Iterable[tuple[str, Any]]) -> None:
    """A routing key is for whoever chose this server. Attention-DP ranks appear as one, which is rank 0."""
    given: dict[str, str] = {}
    for key, value in metadata:
        if key in given:
            raise RequestError(key, "it may be sent only once")
        if key.startswith("openengine-"):
            given[key] = value
    if given.get(_ROUTING_KEY) == "":
        raise RequestError(_ROUTING_KEY, "it is empty")
    if _integer(given, _RANK):
        raise RequestError(_RANK, "this server has only rank 0")
    if _integer(given, _PRIORITY):
        raise unsupported(_PRIORITY, "a priority other than 0")


def unsupported(field: str, feature: str) -> StatusError:
    return StatusError(StatusCode.UNIMPLEMENTED, f"{field}: {feature} is not supported")


def _integer(metadata: dict[str, str], key: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", text := metadata.get(key, "0")):
        raise RequestError(key, "it must be an integer in base 10")
    return int(text)


def _refuse_unsupported(request: pb.GenerateRequest) -> None:
    if request.kv.bypass_prefix_cache:
        raise unsupported("kv.bypass_prefix_cache", "bypassing the cache")
    if request.response.prompt_logprob_start:
        raise unsupported("response.prompt_logprob_start", "scoring only a part of the prompt")
    if request.guided.backend not in ("", "llguidance"):
        raise unsupported("guided.backend", "a backend other than llguidance")
    for name in ("prompt_candidates", "output_candidates"):
        if (kind := getattr(request.response, name).WhichOneof("selection")) not in (None, "top_n"):
            raise unsupported(f"response.{name}.{kind}", "a selection other than top_n")


def _limits(request: pb.GenerateRequest) -> list[Limit]:
    return [
        Limit("stop", request.stopping.conditions, MAX_STOP_STRINGS + MAX_TOKEN_LIST, "conditions"),
        Limit("grammar", request.guided.choice.choices, _MAX_CHOICES, "choices"),
        Limit("media", request.media, MAX_IMAGES, "items"),
    ]


def _sampling_params(request: pb.GenerateRequest) -> SamplingParams:
    stopping, response = request.stopping, request.response
    if not all(each.WhichOneof("condition") for each in stopping.conditions):
        raise RequestError("stop", "each condition needs a stop_text or a stop_token_id")
    return SamplingParams(
        **given_fields(request.sampling, *_SAMPLING_FIELDS),
        max_tokens=stopping.max_tokens if stopping.HasField("max_tokens") else None,
        min_tokens=stopping.min_tokens,
        stop=[each.stop_text for each in stopping.conditions if each.HasField("stop_text")],
        stop_token_ids=[each.stop_token_id for each in stopping.conditions if each.HasField("stop_token_id")],
        ignore_eos=stopping.ignore_eos,
        include_stop_str_in_output=stopping.include_stop_in_output,
        logprobs=response.output_candidates.top_n if response.return_output_logprobs else None,
        prompt_logprobs=response.prompt_candidates.top_n if response.return_prompt_logprobs else None,
        grammar=_grammar(request.guided),
    )


def _grammar(guided: pb.GuidedDecoding) -> str | None:
    match guided.WhichOneof("guide"):
        case "json_object":
            return grammars.json_grammar(None)
        case "json_schema":
            return grammars.json_grammar(grammars.parse_schema(guided.json_schema))
        case "regex":
            return grammars.regex_grammar(guided.regex)
        case "ebnf_grammar":
            return grammars.lark_grammar(grammars.ebnf_lark(guided.ebnf_grammar))
        case "choice":
            return grammars.lark_grammar(grammars.choice_lark(guided.choice.choices))
        case "structural_tag":
            raise unsupported("guided.structural_tag", "a structural tag")
    return None


def _image_source(item: pb.MediaItem) -> str | bytes:
    if item.modality not in (pb.MODALITY_IMAGE, pb.MODALITY_UNSPECIFIED):
        raise unsupported("media.modality", "anything but an image")
    if not (kind := item.WhichOneof("source")):
        raise RequestError("media", "each item needs a url, a data_uri or raw_bytes")
    source: str | bytes = getattr(item, kind)
    return source


def _extra(request: pb.GenerateRequest, key: str, default: T) -> T:
    """The protocol has an engine pass over the keys that it does not know."""
    if key not in request.extra.fields:
        return default
    value, kind = request.extra.fields[key], "bool" if isinstance(default, bool) else "string"
    if not value.HasField(f"{kind}_value"):
        raise RequestError(f"extra.{key}", f"it must be a {kind}")
    found: T = getattr(value, f"{kind}_value")
    return found
