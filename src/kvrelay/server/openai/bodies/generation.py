"""What completion and chat requests have in common."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from kvrelay.core.sampling import MAX_TOKEN_LIST, SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.choices import MAX_N
from kvrelay.server.fields import Fields, RetentionFields, Texts, TokenIds, or_else
from kvrelay.server.openai.bodies.cache import ConversationParams, DisaggregatedParams
from kvrelay.server.openai.bodies.structure import StructureFields
from kvrelay.server.openai.bodies.unsupported import Refusals, refuse_unsupported

TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Fields):
    """The fields that pass to `SamplingParams` as they are. It owns their defaults."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[str | Texts | None, or_else("stop", "a string or a list of them")] = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class GenerationBody(SamplingFields, StructureFields):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: Annotated[dict[TokenIdKey, float], or_else("logit_bias", "a map from token ids to numbers")] = Field(
        default_factory=dict
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None
    conversation_params: ConversationParams = ConversationParams()
    kv_cache_retention: RetentionFields | None = None
    disaggregated_params: DisaggregatedParams = DisaggregatedParams()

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

    @property
    def may_be_slow(self) -> bool:
        """Whether making the prompt may compile a grammar or fetch an image."""
        return self.structure_field is not None

    @property
    def reply_limit(self) -> int | None:
        limits = (self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), self.default_max_tokens)

    def sampling_params(self) -> SamplingParams:
        """All but the grammar, which takes time to make."""
        given = {name: getattr(self, name) for name in self.model_fields_set.intersection(SamplingFields.model_fields)}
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
