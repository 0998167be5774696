"""The JSON of completion and chat replies, whole and in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from kvrelay.core.request import Logprobs
from kvrelay.llm.generation import Delta, Generation
from kvrelay.llm.tokenizer import Tokenizer
from kvrelay.server.schemas import GenerationBody

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot write."""


class Reply(ABC):
    """Formats one request's reply. Give it each delta once, in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, body: GenerationBody, tokenizer: Tokenizer) -> None:
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._body = body
        self._tokenizer = tokenizer
        self._tokens_sent = 0
        self._chars_sent = 0

    def whole(self, deltas: Sequence[Delta], generation: Generation) -> Json:
        choices = [self._choice(deltas) | _handoff(generation)]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": _usage(generation)}

    def chunk(self, delta: Delta, generation: Generation) -> Json:
        chunk = {**self._header, "object": self.chunk_object, "choices": [self._choice([delta]) | _handoff(generation)]}
        self._tokens_sent += 1
        self._chars_sent += len(delta.text)
        return chunk | {"usage": None} if self._body.stream_options.include_usage else chunk

    def usage_chunk(self, generation: Generation) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": _usage(generation)}

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: Sequence[tuple[Delta, Logprobs]]) -> Json: ...

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        scored = [(delta, delta.logprobs) for delta in deltas if delta.logprobs]
        choice = {
            "index": 0,
            **self._content("".join(delta.text for delta in deltas)),
            "logprobs": self._logprobs(scored) if scored else None,
            "finish_reason": deltas[-1].finish_reason,
        }
        return choice | {"token_ids": [delta.token for delta in deltas]} if self._body.return_token_ids else choice

    def _spell(self, token: int) -> str:
        # Escaped, not replaced, so that two parts of characters do not become the same key.
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, scored: Sequence[tuple[Delta, Logprobs]]) -> Json:
        offsets = [self._chars_sent]
        for delta, _ in scored[:-1]:
            offsets.append(offsets[-1] + len(delta.text))
        return {
            "tokens": [self._spell(delta.token) for delta, _ in scored],
            "token_logprobs": [_finite(logprobs.chosen) for _, logprobs in scored],
            "top_logprobs": [self._top(delta.token, logprobs) for delta, logprobs in scored],
            "text_offset": offsets,
        }

    def _top(self, chosen: int, logprobs: Logprobs) -> dict[str, float]:
        return {self._spell(token): _finite(logprob) for token, logprob in (*logprobs.top, (chosen, logprobs.chosen))}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        role = {} if self._tokens_sent else {"role": "assistant"}
        return {"delta" if self._body.stream else "message": {**role, "content": text}}

    def _logprobs(self, scored: Sequence[tuple[Delta, Logprobs]]) -> Json:
        return {"content": [self._entry_with_top(delta.token, logprobs) for delta, logprobs in scored]}

    def _entry_with_top(self, token: int, logprobs: Logprobs) -> Json:
        return self._entry(token, logprobs.chosen) | {"top_logprobs": [self._entry(*each) for each in logprobs.top]}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": self._spell(token), "logprob": _finite(logprob), "bytes": list(raw)}


def _handoff(generation: Generation) -> Json:
    params = {"request_type": "generation_only", "encoded_opaque_state": generation.ticket}
    return {"disaggregated_params": params} if generation.ticket else {}


def _usage(generation: Generation) -> Json:
    prompt_tokens, cached = len(generation.request.prompt), generation.cached
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generation.num_tokens,
        "total_tokens": prompt_tokens + generation.num_tokens,
        "prompt_tokens_details": {"cached_tokens": cached.total, "cached_tokens_by_source": asdict(cached)},
    }


def _finite(logprob: float) -> float:
    return max(LOWEST_LOGPROB, logprob)
