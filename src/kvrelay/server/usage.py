"""What a request has used so far, for every API to report in its own words."""

from collections import Counter
from dataclasses import asdict

from kvrelay.core.request import CachedTokens
from kvrelay.frontend.generation import Generation
from kvrelay.server.fields import JsonObject


class Usage:
    """Running totals over all of a request's choices, since every chunk may report them. A prompt counts once."""

    def __init__(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._cached_by_prompt: dict[int, CachedTokens] = {}
        self._cached = Counter(asdict(CachedTokens()))
        self._explanation: JsonObject = {}

    @property
    def cached_tokens(self) -> int:
        return self._cached.total()

    def count_prompt(self, prompt: int, generation: Generation) -> None:
        """Call it at each choice's first token.

        The choice that found least counts. Any may be admitted first, and the others then find its work too.
        """
        before, found = self._cached_by_prompt.get(prompt), generation.cached
        if before is None or (found.total, found.device) < (before.total, before.device):
            self._cached_by_prompt[prompt] = found
            self._cached.subtract(asdict(before) if before else {})
            self._cached.update(asdict(found))
            if generation.explains_cache:
                self._explanation = {"cache_miss": generation.cache_miss and asdict(generation.cache_miss)}

    def prompt_details(self) -> JsonObject:
        """The same in every API."""
        return {"cached_tokens": self.cached_tokens, "cached_tokens_by_source": dict(self._cached), **self._explanation}
