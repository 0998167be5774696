"""Logprobs, in the shapes of completions and of chat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvrelay.core.request import Logprobs
from kvrelay.frontend.generation import Delta
from kvrelay.frontend.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot write."""


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None
    """None for a prompt's first token, which nothing predicts."""
    offset: int


def completion_logprobs(tokenizer: Tokenizer, scored: Sequence[Scored]) -> dict[str, Any]:
    def top(token: int, logprobs: Logprobs) -> dict[str, float]:
        return {spell(tokenizer, each): _finite(value) for each, value in (*logprobs.top, (token, logprobs.chosen))}

    return {
        "tokens": [spell(tokenizer, each.token) for each in scored],
        "token_logprobs": [each.logprobs and _finite(each.logprobs.chosen) for each in scored],
        "top_logprobs": [each.logprobs and top(each.token, each.logprobs) for each in scored],
        "text_offset": [each.offset for each in scored],
    }


def chat_logprobs(tokenizer: Tokenizer, deltas: Sequence[Delta]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        raw = tokenizer.token_bytes(token)
        return {"token": spell(tokenizer, token), "logprob": _finite(logprob), "bytes": list(raw)}

    def entry_with_top(token: int, logprobs: Logprobs) -> dict[str, Any]:
        return entry(token, logprobs.chosen) | {"top_logprobs": [entry(*each) for each in logprobs.top]}

    return {"content": [entry_with_top(delta.token, delta.logprobs) for delta in deltas if delta.logprobs]}


def spell(tokenizer: Tokenizer, token: int) -> str:
    # Escaped, not replaced, so that two parts of characters do not become the same key.
    return tokenizer.token_bytes(token).decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return max(LOWEST_LOGPROB, logprob)
