"""The body of `/v1/completions`, and the fields that chat shares with it.

Types are checked here; ranges, by the values that they become.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kvrelay.core.sampling import MAX_LOGPROBS, MAX_TOKEN_LIST, SamplingParams, check_range
from kvrelay.errors import RequestError
from kvrelay.frontend.choices import MAX_N
from kvrelay.frontend.truncation import Side, Truncation
from kvrelay.server.extensions import UNSUPPORTED_EXTENSIONS, SamplingFields
from kvrelay.server.fields import Fields, GenerationFields, Refusals, TokenIds, or_else, refuse_unsupported
from kvrelay.server.openai.structured_output import StructureFields

MAX_CHOICES = 2048
"""Prompts times `n`."""

TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_BATCH = Field(max_length=MAX_CHOICES, fail_fast=True)

_EVERYWHERE: Refusals = {
    "suffix": ("filling in the middle", [""]),
    "functions": ("the older form of tools", [[]]),
    "function_call": ("the older form of tool_choice", ["none", "auto"]),
    "modalities": ("output other than text", [["text"]]),
    "audio": ("output other than text", []),
    "verbosity": ("setting the reply's verbosity", ["medium"]),
    "web_search_options": ("web search", []),
    "prompt_cache_options.prewarm": ("computing a prompt with no reply", [False]),
    **UNSUPPORTED_EXTENSIONS,
}
UNSUPPORTED: Refusals = {
    **_EVERYWHERE,
    "tools": ("tool calling outside chat", [[]]),
    "tool_choice": ("tool calling outside chat", ["none", "auto"]),
    "documents": ("passing documents outside chat", [[]]),
    "include_reasoning": ("hiding the reasoning outside chat", [True]),
}
UNSUPPORTED_IN_CHAT: Refusals = {
    **_EVERYWHERE,
    "echo": ("echoing in chat", [False]),
    "add_special_tokens": ("adding special tokens to the template's own", [False]),
}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(GenerationFields, SamplingFields, StructureFields):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: Annotated[dict[TokenIdKey, float], or_else("logit_bias", "a map from token ids to numbers")] = Field(
        default_factory=dict
    )
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: Annotated[int | Literal[False], or_else("prompt_logprobs", "an integer")] = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None

    default_max_tokens: ClassVar[int | None]
    unsupported: ClassVar[Refusals]

    @model_validator(mode="before")
    @classmethod
    def _refuse_early(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, cls.unsupported)
        # pydantic would check, and find fault with, each entry of a map before it counted them.
        if isinstance(biases := data.get("logit_bias"), dict) and len(biases) > MAX_TOKEN_LIST:
            raise RequestError("logit_bias", f"logit_bias takes at most {MAX_TOKEN_LIST} tokens")
        return data

    @model_validator(mode="after")
    def _returns_every_choice(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of", "best_of: returning only the best choices is not supported; set it to n")
        return self

    @model_validator(mode="after")
    def _has_a_place_for_prompt_scores(self) -> Self:
        check_range("prompt_logprobs", self.prompt_logprobs or 0, 0, MAX_LOGPROBS)
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs", "prompt_logprobs is not available when stream is true")
        return self

    @property
    def num_prompt_logprobs(self) -> int | None:
        """How many of the likeliest tokens the reply's `prompt_logprobs` lists. As in vLLM, a stream ignores a 0."""
        return None if self.stream or self.prompt_logprobs is False else self.prompt_logprobs

    @property
    def truncation(self) -> Truncation:
        return Truncation(self.truncate_prompt_tokens, self.truncation_side)

    @property
    def may_be_slow(self) -> bool:
        return self.structure_field is not None or self.truncate_prompt_tokens is not None

    @property
    def reply_limit(self) -> int | None:
        limits = (self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), self.default_max_tokens)

    def sampling_params(self) -> SamplingParams:
        """All but the grammar, which takes time to make."""
        given = self.given_sampling()
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        return SamplingParams(**{"max_tokens": self.reply_limit, "logit_bias": biases, **given, **self._own_params()})

    def name_of(self, field: str) -> str:
        """What this body calls a field that the layers below have found fault with."""
        names = {
            "max_tokens": "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens",
            "conversation_id": "conversation_params",
            "grammar": self.structure_field or field,
        }
        return (names | self._own_names()).get(field, field)

    def _own_params(self) -> dict[str, Any]:
        raise NotImplementedError

    def _own_names(self) -> dict[str, str]:
        raise NotImplementedError


class CompletionBody(GenerationBody):
    prompt: Annotated[
        str | TokenIds | Annotated[list[str], _BATCH] | Annotated[list[TokenIds], _BATCH],
        Field(union_mode="left_to_right"),
        or_else("prompt", f"a string, a list of token ids, or a list of at most {MAX_CHOICES} of either"),
    ]
    logprobs: Annotated[int | bool, or_else("logprobs", "an integer or a boolean")] = False
    echo: bool = False
    add_special_tokens: bool = True

    default_max_tokens = 16
    unsupported = UNSUPPORTED

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return list(given) if isinstance(given, list) and given and not isinstance(given[0], int) else [given]

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.reply_limit == 0

    def _own_params(self) -> dict[str, Any]:
        count = (0 if self.logprobs else None) if isinstance(self.logprobs, bool) else self.logprobs
        prompt_counts = {self.num_prompt_logprobs, count if self.echo else None}
        params = {"logprobs": count, "prompt_logprobs": max((c for c in prompt_counts if c is not None), default=None)}
        # The prompt's scores come with the engine's first token, which the reply then leaves out.
        return params | {"max_tokens": 1} if self.only_echoes else params

    def _own_names(self) -> dict[str, str]:
        return {"prompt_logprobs": "logprobs"} if self.num_prompt_logprobs is None else {}
