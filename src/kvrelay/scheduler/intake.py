"""Refuses, on arrival and with the numbers, a request that could never be served."""

from bisect import bisect_right
from dataclasses import dataclass

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.table import Content
from kvrelay.config.settings import Settings
from kvrelay.core.request import Request
from kvrelay.errors import RequestError
from kvrelay.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ModelLimits:
    vocab_size: int
    max_seq_len: int
    eos_tokens: frozenset[int] = frozenset()


class Intake:
    def __init__(self, settings: Settings, limits: ModelLimits, cache: CacheManager) -> None:
        self._settings, self._limits, self._cache = settings, limits, cache

    def accept(self, request: Request) -> Sequence:
        self._check_tokens(request)
        params = request.params
        stop_tokens = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._limits.eos_tokens)
        max_tokens = self._max_tokens(len(request.prompt), params.max_tokens)
        return Sequence(Content(request, self._cache.spec.tokens_per_block), max_tokens, stop_tokens)

    def _check_tokens(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("prompt", "the prompt is empty")
        params, size = request.params, self._limits.vocab_size
        lists = {"prompt": request.prompt, "stop_token_ids": params.stop_token_ids, "logit_bias": params.logit_bias}
        for name, tokens in lists.items():
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                bad = next(token for token in tokens if not 0 <= token < size)
                raise RequestError(name, f"{name} has token id {bad}, outside the vocabulary of {size}")

    def _max_tokens(self, prompt: int, asked: int | None) -> int:
        context, budget = self._limits.max_seq_len, self._settings.max_num_tokens
        if not self._settings.enable_chunked_prefill and prompt > budget:
            message = f"the prompt has {prompt} tokens, but with chunked prefill off max_num_tokens is {budget}"
            raise RequestError("prompt", message)
        for field, reply in (("prompt", 1), ("max_tokens", asked or 1)):
            what = f"{prompt} prompt tokens and {reply} to generate"
            if prompt + reply > context:
                raise RequestError(field, f"{what} exceed the maximum context length of {context} tokens")
            pages, capacity = self._pages_needed(prompt, reply), self._cache.pool.capacity
            if pages > capacity:
                spec = self._cache.spec
                tokens = capacity // len(spec.groups) * spec.tokens_per_block
                raise RequestError(field, f"{what} need {pages} pages; the KV cache has {capacity} ({tokens} tokens)")
        replies = range(1, context - prompt + 1)
        return asked or bisect_right(replies, capacity, key=lambda reply: self._pages_needed(prompt, reply))

    def _pages_needed(self, prompt: int, reply: int) -> int:
        spec = self._cache.spec
        # The last token is never fed back, so it needs no slot.
        return sum(spec.peak_pages(group, prompt + reply - 1, chunk_tokens=1) for group in range(len(spec.groups)))
