"""The bodies of completion and chat requests. Types are checked here; ranges, by the values that they become."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, field_validator, model_validator

from kvrelay.core.retention import DEFAULT_PRIORITY, Retention, TokenRangeRetention
from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.server.unsupported import refuse_unsupported

MAX_TICKET_CHARS = 1024 * 1024


def _or_else(field: str, expected: str) -> WrapValidator:
    """One plain message for a union, in place of a complaint from each of its members."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise RequestError(field, f"{field} must be {expected}") from None

    return WrapValidator(validate)


# Without this, a long list of wrong items would make as long a list of errors.
_FAIL_FAST = Field(fail_fast=True)
TokenIds = Annotated[list[int], _FAIL_FAST]
TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class Fields(BaseModel):
    """Unknown fields are ignored, since routers add their own, and null asks for the default."""

    model_config = ConfigDict(strict=True, frozen=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Fields):
    include_usage: bool = False


class ConversationParams(Fields):
    conversation_id: str | None = None


class DisaggregatedParams(Fields):
    request_type: Literal["context_only", "generation_only", "context_and_generation"] = "context_and_generation"
    encoded_opaque_state: Annotated[str, Field(max_length=MAX_TICKET_CHARS)] = ""

    def ticket(self) -> str:
        if not self.encoded_opaque_state:
            raise RequestError(
                "disaggregated_params",
                "disaggregated_params lacks the encoded_opaque_state that the context server gave",
            )
        return self.encoded_opaque_state


class ReleaseBody(Fields):
    disaggregated_params: DisaggregatedParams


class TokenRangeFields(Fields):
    token_start: int = 0
    token_end: int | None = None
    priority: int = DEFAULT_PRIORITY
    duration_ms: int | None = None


class RetentionFields(Fields):
    token_range_retention_configs: Annotated[list[TokenRangeFields], _FAIL_FAST] = []
    decode_retention_priority: int | None = None
    decode_duration_ms: int | None = None

    def retention(self) -> Retention:
        ranges = tuple(TokenRangeRetention(**dict(each)) for each in self.token_range_retention_configs)
        return Retention(ranges, self.decode_retention_priority, self.decode_duration_ms)


class SamplingFields(Fields):
    """The fields that pass to `SamplingParams` as they are. It owns their defaults."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[str | Annotated[list[str], _FAIL_FAST] | None, _or_else("stop", "a string or a list of them")] = (
        None
    )
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class GenerationBody(SamplingFields):
    """What completions and chat have in common."""

    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: Annotated[dict[TokenIdKey, float], _or_else("logit_bias", "a map from token ids to numbers")] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None
    conversation_params: ConversationParams = ConversationParams()
    kv_cache_retention: RetentionFields | None = None
    disaggregated_params: DisaggregatedParams = DisaggregatedParams()

    default_max_tokens: ClassVar[int | None]
    own_names: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data)
        return data

    def sampling_params(self) -> SamplingParams:
        given = {name: getattr(self, name) for name in self.model_fields_set.intersection(SamplingFields.model_fields)}
        limits = (self.max_completion_tokens, self.max_tokens)
        return SamplingParams(
            max_tokens=next((limit for limit in limits if limit is not None), self.default_max_tokens),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=self.num_top_logprobs(),
            **given,
        )

    def num_top_logprobs(self) -> int | None:
        raise NotImplementedError

    def name_of(self, field: str) -> str:
        """What this body calls a field that the layers below have found fault with."""
        if field == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return {"conversation_id": "conversation_params", **self.own_names}.get(field, field)


class CompletionBody(GenerationBody):
    prompt: Annotated[str | TokenIds, _or_else("prompt", "a string or a list of token ids")]
    logprobs: Annotated[int | bool, _or_else("logprobs", "an integer or a boolean")] = False

    default_max_tokens = 16

    @field_validator("prompt", mode="before")
    @classmethod
    def _unwrap_batch_of_one(cls, prompt: object) -> object:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise RequestError("prompt", "several prompts in one request are not supported; send a request for each")
        return prompt[0]

    def num_top_logprobs(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = ""
    """A string or a list of parts. Checked where the prompt is built."""
    name: str | None = None
    tool_calls: list[Any] = []

    @model_validator(mode="after")
    def _has_no_tool_calls(self) -> "Message":
        if self.tool_calls:
            raise RequestError("messages", "tool calls are not supported")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name, which templates lack
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: int = 0

    default_max_tokens = None
    own_names: ClassVar[Mapping[str, str]] = {"prompt": "messages", "logprobs": "top_logprobs"}

    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None
