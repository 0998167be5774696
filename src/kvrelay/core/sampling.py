"""How a request's tokens are chosen, and when it stops."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, ReprEnum
from numbers import Integral, Real

from kvrelay.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARS = 128
MAX_TOKEN_LIST = 4096
MAX_INT = 2**63 - 1
RANDOM_SEED = -1
NO_BUDGET = -1
CHECKPOINT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
"""Where these are not given, the checkpoint's `generation_config.json` may say."""


class _UnsetFloat(float, ReprEnum):
    """A default is an ordinary number to its readers, yet can be told from the same number given, even in a copy."""

    ZERO = 0.0
    ONE = 1.0

    __repr__ = float.__repr__


class _UnsetInt(IntEnum):
    ZERO = 0

    __repr__ = int.__repr__


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """Checked on construction: a bad value raises `RequestError`, which names the field."""

    max_tokens: int | None = 16
    """None generates until the context, or the cache, is full."""
    temperature: float = _UnsetFloat.ONE
    """0 is greedy."""
    top_k: int = _UnsetInt.ZERO
    """0 or -1 keeps every token."""
    top_p: float = _UnsetFloat.ONE
    min_p: float = _UnsetFloat.ZERO
    seed: int | None = None
    """None or -1 takes a random one."""
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = _UnsetFloat.ONE
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    """The only tokens that may be chosen. The reply can end before `max_tokens` only if a stop is among them."""
    bad_words: Sequence[str] = ()
    """The token that would complete one of these in the reply, with or without a space before it, is never chosen."""
    thinking_token_budget: int | None = None
    """A thought is closed once it has this many tokens. None or -1 sets no limit."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the chosen one. None reports nothing."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. The whole prompt is then computed, whatever is cached."""
    grammar: str | None = None
    """An llguidance grammar that the reply must follow."""

    def __post_init__(self) -> None:
        for name, texts in (("stop", self.stop), ("bad_words", self.bad_words)):
            object.__setattr__(self, name, (texts,) if isinstance(texts, str) else tuple(texts or ()))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        if self.allowed_token_ids is not None:
            object.__setattr__(self, "allowed_token_ids", tuple(self.allowed_token_ids))
        self._check_numbers()
        self._check_texts()
        self._check_tokens()
        if self.seed == RANDOM_SEED:
            object.__setattr__(self, "seed", None)
        if self.thinking_token_budget == NO_BUDGET:
            object.__setattr__(self, "thinking_token_budget", None)

    @property
    def unset_fields(self) -> frozenset[str]:
        """Those of `CHECKPOINT_FIELDS` that were not given."""
        return frozenset(name for name in CHECKPOINT_FIELDS if isinstance(getattr(self, name), _UnsetFloat | _UnsetInt))

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def token_lists(self) -> dict[str, Collection[int]]:
        """The fields that name tokens."""
        allowed = self.allowed_token_ids or ()
        return {"stop_token_ids": self.stop_token_ids, "logit_bias": self.logit_bias, "allowed_token_ids": allowed}

    def _check_numbers(self) -> None:
        if self.max_tokens is not None:
            check_range("max_tokens", self.max_tokens, 1, MAX_INT)
        if self.seed is not None:
            check_range("seed", self.seed, -MAX_INT - 1, 2 * MAX_INT + 1)
        for name, count in (("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            if count is not None:
                check_range(name, count, 0, MAX_LOGPROBS)
        if self.thinking_token_budget is not None:
            check_range("thinking_token_budget", self.thinking_token_budget, NO_BUDGET, MAX_INT)
        check_range("min_tokens", self.min_tokens, 0, self.max_tokens or MAX_INT)
        check_range("top_k", self.top_k, -1, MAX_INT)
        check_range("temperature", self.temperature, 0.0, 100.0)
        check_range("top_p", self.top_p, 0.0, 1.0)
        check_range("min_p", self.min_p, 0.0, 1.0)
        check_range("repetition_penalty", self.repetition_penalty, 0.01, 100.0)
        check_range("presence_penalty", self.presence_penalty, -2.0, 2.0)
        check_range("frequency_penalty", self.frequency_penalty, -2.0, 2.0)

    def _check_texts(self) -> None:
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError("stop", f"stop takes at most {MAX_STOP_STRINGS} strings")
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_STRING_CHARS for text in self.stop):
            raise RequestError("stop", f"each stop string must have 1 to {MAX_STOP_STRING_CHARS} characters")
        if len(self.bad_words) > MAX_BAD_WORDS:
            raise RequestError("bad_words", f"bad_words takes at most {MAX_BAD_WORDS} strings")
        if not all(isinstance(w, str) and len(w) <= MAX_BAD_WORD_CHARS and w.strip() for w in self.bad_words):
            message = f"each of bad_words must have 1 to {MAX_BAD_WORD_CHARS} characters, and not only spaces"
            raise RequestError("bad_words", message)

    def _check_tokens(self) -> None:
        if self.allowed_token_ids == ():
            raise RequestError("allowed_token_ids", "allowed_token_ids is empty, so no token could be chosen")
        for name, tokens in self.token_lists.items():
            if len(tokens) > MAX_TOKEN_LIST:
                raise RequestError(name, f"{name} takes at most {MAX_TOKEN_LIST} tokens")
            _check_each(name, tokens, 0, MAX_INT)
        _check_each("logit_bias", self.logit_bias.values(), -100.0, 100.0)


def _check_each(name: str, values: Collection[float], low: float, high: float) -> None:
    """Takes no Python step for each value, since the engine's loop does this again for every choice that it reads."""
    if not values:
        return
    for one_of_its_type in dict(zip(map(type, values), values, strict=True)).values():
        check_range(name, one_of_its_type, low, high)
    check_range(name, min(values), low, high)
    check_range(name, max(values), low, high)
    if isinstance(low, float) and math.isnan(sum(values)):  # `min` and `max` can pass over one
        check_range(name, math.nan, low, high)


def check_range(name: str, value: object, low: float, high: float) -> None:
    """Require `low <= value <= high`, and a whole number if `low` is one."""
    kind, noun = (Integral, "an integer") if isinstance(low, int) else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        limits = f"of at least {low}" if high == MAX_INT else f"from {low} to {high}"
        raise RequestError(name, f"{name} must be {noun} {limits}, not {str(value)[:40]}")
