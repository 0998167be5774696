"""A token's logprobs, as OpenAI's APIs write them."""

from kvrelay.core.request import Logprobs
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.fields import JsonObject

LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot write."""


def logprob_entry(tokenizer: Tokenizer, token: int, logprobs: Logprobs) -> JsonObject:
    def entry(token: int, logprob: float) -> JsonObject:
        raw = tokenizer.token_bytes(token)
        return {"token": spell(tokenizer, token), "logprob": finite(logprob), "bytes": list(raw)}

    return entry(token, logprobs.chosen) | {"top_logprobs": [entry(*each) for each in logprobs.top]}


def spell(tokenizer: Tokenizer, token: int) -> str:
    # Escaped, not replaced, so that two parts of characters do not become the same key.
    return tokenizer.token_bytes(token).decode(errors="backslashreplace")


def finite(logprob: float) -> float:
    return max(LOWEST_LOGPROB, logprob)
