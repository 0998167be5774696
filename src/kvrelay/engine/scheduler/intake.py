"""Refuses, on arrival and with the numbers, a request that could never be served."""

from bisect import bisect_right
from collections.abc import Mapping

from kvrelay.config.settings import Settings
from kvrelay.core.adapters import Adapter
from kvrelay.core.request import Request, check_ids
from kvrelay.core.step import BASE_MODEL
from kvrelay.core.traits import ModelTraits
from kvrelay.engine.cache.manager import CacheManager
from kvrelay.engine.cache.table import Content
from kvrelay.engine.scheduler.sequence import Sequence
from kvrelay.errors import ContextLengthError, RequestError


class Intake:
    def __init__(self, settings: Settings, traits: ModelTraits, cache: CacheManager) -> None:
        self._settings, self._traits, self._cache = settings, traits, cache

    def accept(self, request: Request) -> Sequence:
        self._check_tokens(request)
        self._check_images(request)
        least_chunk = max((each.end - each.start for each in request.images if each.attends_both_ways), default=1)
        params, traits, adapter = request.params, self._traits, self._adapter_number(request.adapter)
        ignores_eos = params.ignore_eos and not params.grammar  # a grammar that is complete allows nothing else
        stop_tokens = frozenset(params.stop_token_ids) | (frozenset() if ignores_eos else traits.eos_tokens)
        max_tokens = self._max_tokens(len(request.prompt), 1 if request.hands_off else params.max_tokens, least_chunk)
        content = Content(request, self._cache.spec.tokens_per_block, traits)
        return Sequence(content, max_tokens, stop_tokens, adapter, traits.max_drafts)

    def name_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        """For requests to come. Those that are here keep the slot and the digest that they were given."""
        self._traits = self._traits.with_adapters(adapters)

    def _adapter_number(self, name: str | None) -> int:
        slots = self._traits.adapter_slots
        if name is not None and name not in slots:
            raise RequestError("model", f"there is no adapter {name[:200]!r}; this server has {list(slots) or 'none'}")
        return BASE_MODEL if name is None else slots[name]

    def _check_images(self, request: Request) -> None:
        if request.images and self._traits.image_token < 0:
            raise RequestError("prompt", "this model does not take images")
        end = 0
        for image in request.images:
            if not end <= image.start < image.end <= len(request.prompt):
                raise RequestError("prompt", "images must lie within the prompt, in order and apart")
            end = image.end

    def _check_tokens(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("prompt", "the prompt is empty")
        size, allowed = self._traits.vocab_size, request.params.allowed_token_ids
        check_ids("prompt", request.prompt, size)
        for field, tokens in request.params.token_lists.items():
            check_ids(field, tokens, size)
        check_ids("bad_words", last_tokens := {tokens[-1] for tokens in request.bad_sequences}, size)
        if allowed and last_tokens.issuperset(allowed):
            raise RequestError("bad_words", "each of allowed_token_ids ends one of bad_words, so none might be left")
        if request.thought_budget:
            check_ids("thinking_token_budget", [request.thought_budget.closing], size)

    def _max_tokens(self, prompt: int, asked: int | None, least_chunk: int) -> int:
        context, budget = self._traits.max_seq_len, self._settings.max_num_tokens
        if least_chunk > budget:
            raise RequestError(
                "prompt", f"an image's {least_chunk} tokens need one step, and max_num_tokens is {budget}"
            )
        if not self._settings.enable_chunked_prefill and prompt > budget:
            what = f"it has {prompt} tokens, but with chunked prefill off max_num_tokens is {budget}"
            raise ContextLengthError.of("prompt", budget, what)
        for field, reply in (("prompt", 1), ("max_tokens", asked or 1)):
            what = f"{prompt} prompt tokens and {reply} to generate"
            if prompt + reply > context:
                raise ContextLengthError.of(field, context, what)
            pages, capacity = self._pages_needed(prompt, reply, least_chunk), self._cache.allocator.capacity
            if pages > capacity:
                spec = self._cache.spec
                tokens = spec.tokens_in(capacity)
                what += f" need {pages} pages; the KV cache has {capacity} ({tokens} tokens)"
                raise ContextLengthError.of(field, tokens, what)
        replies = range(1, context - prompt + 1)
        return asked or bisect_right(
            replies, capacity, key=lambda reply: self._pages_needed(prompt, reply, least_chunk)
        )

    def _pages_needed(self, prompt: int, reply: int, chunk_tokens: int) -> int:
        spec = self._cache.spec
        # The last token is never fed back, so it needs no slot.
        return sum(spec.peak_pages(group, prompt + reply - 1, chunk_tokens) for group in range(len(spec.groups)))
