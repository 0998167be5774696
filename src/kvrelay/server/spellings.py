"""How logprobs write each token, worked out once. A streamed token can have 21 of them."""

from functools import lru_cache

import msgspec

from kvrelay.frontend.text.tokenizer import Tokenizer


class _Texts(dict[int, str]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> str:
        # Escaped, not replaced, so that two parts of characters do not become the same key.
        text = self[token] = self._tokenizer.token_bytes(token).decode(errors="backslashreplace")
        return text


class _ByteLists(dict[int, msgspec.Raw]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> msgspec.Raw:
        json = self[token] = msgspec.Raw(msgspec.json.encode(list(self._tokenizer.token_bytes(token))))
        return json


texts_of, byte_lists_of = lru_cache(maxsize=1)(_Texts), lru_cache(maxsize=1)(_ByteLists)
"""By token, so no larger than the vocabulary. A server has one tokenizer."""
