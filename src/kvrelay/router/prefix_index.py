"""The prefixes that a cache is thought to hold."""

from bisect import bisect_left
from collections import OrderedDict
from itertools import pairwise

from kvrelay.router.prompt import Prompt


class PrefixIndex:
    """It forgets as a server evicts: what was used longest ago, and a prompt's end before its start."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sizes: OrderedDict[int, int] = OrderedDict()
        """The tokens that each key adds to the key before it."""

    def __len__(self) -> int:
        return len(self._sizes)

    def match(self, prompt: Prompt, at_most: int) -> int:
        """How many of the prompt's keys it has. Those are always the first ones, so a binary search finds them."""
        sizes, keys = self._sizes, prompt.keys
        if not at_most or keys[0] not in sizes:
            return 0
        return bisect_left(keys, True, 1, at_most, key=lambda key: key not in sizes)

    def add(self, prompt: Prompt) -> None:
        for key, (end, start) in zip(reversed(prompt.keys), pairwise(reversed(prompt.lengths)), strict=True):
            self.tokens += end - start - self._sizes.pop(key, 0)
            self._sizes[key] = end - start

    def remove(self, keys: list[int]) -> None:
        self.tokens -= sum(self._sizes.pop(key, 0) for key in keys)

    def trim(self, max_keys: int, max_tokens: float) -> None:
        while len(self._sizes) > max_keys or self.tokens > max_tokens:
            self.tokens -= self._sizes.popitem(last=False)[1]
