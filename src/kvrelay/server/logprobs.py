"""A token's logprobs, as OpenAI's APIs write them."""

from kvrelay.core.request import Logprobs
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.fields import JsonObject

LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot write."""
_ESCAPED = "backslashreplace"
"""Not replaced, so that two parts of characters do not become the same key."""


def logprob_entry(tokenizer: Tokenizer, token: int, logprobs: Logprobs) -> JsonObject:
    entries: list[JsonObject] = []
    for each, logprob in ((token, logprobs.chosen), *logprobs.top):
        raw = tokenizer.token_bytes(each)
        entries.append({"token": raw.decode("utf-8", _ESCAPED), "logprob": finite(logprob), "bytes": list(raw)})
    entries[0]["top_logprobs"] = entries[1:]
    return entries[0]


def spell(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token).decode("utf-8", _ESCAPED)


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
