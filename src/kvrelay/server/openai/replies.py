"""The JSON of completion and chat replies, whole and in chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from kvrelay.core.request import CachedTokens
from kvrelay.frontend.generation import Delta, Generation
from kvrelay.server.fields import JsonObject
from kvrelay.server.openai.body import GenerationBody
from kvrelay.server.openai.chat_body import ChatBody
from kvrelay.server.openai.jobs import Jobs


class Reply:
    """Formats one request's reply. Each job is one choice, and has the generation of the same index."""

    def __init__(self, model: str, body: GenerationBody, jobs: Jobs, generations: Mapping[int, Generation]) -> None:
        is_chat = isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._body = body
        self._choices = jobs.choices
        self._generations = generations
        # Running totals, since every chunk may report them. A prompt counts once.
        self._prompt_tokens = sum(len(first.prompt) for first, *_ in jobs.by_prompt)
        self._cached_by_prompt: dict[int, CachedTokens] = {}
        self._cached = Counter(asdict(CachedTokens()))
        self._completion_tokens = 0
        self._reasoning_tokens = 0

    def whole(self, deltas: Mapping[int, Sequence[Delta]]) -> JsonObject:
        choices = [self._choice(index, deltas[index]) for index in sorted(deltas)]
        return {**self._header, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: Delta) -> JsonObject:
        chunk: JsonObject = {**self._header, "choices": [self._choice(index, [delta])]}
        if (options := self._body.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> JsonObject:
        return {**self._header, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, deltas: Sequence[Delta]) -> JsonObject:
        generation, state = self._generations[index], self._choices[index]
        choice = {"index": index, **self._add(index, deltas)}
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas] if state.num_tokens else []
        if generation.ticket:
            choice["disaggregated_params"] = {
                "request_type": "generation_only",
                "encoded_opaque_state": generation.ticket,
            }
        return choice

    def _add(self, index: int, deltas: Sequence[Delta]) -> JsonObject:
        generation, state = self._generations[index], self._choices[index]
        tokens_before, reasoning_before = state.num_tokens, state.num_reasoning_tokens
        added = state.add(deltas, generation)
        self._completion_tokens += state.num_tokens - tokens_before
        self._reasoning_tokens += state.num_reasoning_tokens - reasoning_before
        if not tokens_before:
            self._count_cached(index // self._body.n, generation.cached)
        return added

    def _count_cached(self, prompt: int, found: CachedTokens) -> None:
        """The choice that found least counts. Any may be admitted first, and the others then find its work too."""
        before = self._cached_by_prompt.get(prompt)
        if before is None or (found.total, found.device) < (before.total, before.device):
            self._cached_by_prompt[prompt] = found
            self._cached.subtract(asdict(before) if before else {})
            self._cached.update(asdict(found))

    def _usage(self) -> JsonObject:
        cached = self._cached
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached.total(), "cached_tokens_by_source": dict(cached)},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
