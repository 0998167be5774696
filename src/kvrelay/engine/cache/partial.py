"""Finds a cached block that begins like the one a request needs, so that its start can be copied."""

from array import array
from collections import OrderedDict
from collections.abc import Callable

MAX_SIBLINGS = 8


class PartialIndex:
    """The tokens of recent blocks, by their parent's hash. Entries may outlive their pages."""

    def __init__(self, max_parents: int) -> None:
        self._max_parents = max_parents
        self._children: OrderedDict[bytes, dict[bytes, array[int]]] = OrderedDict()

    def add(self, parent: bytes, block_hash: bytes, tokens: "array[int]") -> None:
        siblings = self._children[parent] = self._children.pop(parent, {})
        siblings.pop(block_hash, None)
        siblings[block_hash] = tokens
        if len(siblings) > MAX_SIBLINGS:
            del siblings[next(iter(siblings))]
        if len(self._children) > self._max_parents:
            self._children.popitem(last=False)

    def best(self, parent: bytes, tokens: "array[int]", is_cached: Callable[[bytes], bool]) -> tuple[int, bytes]:
        """(tokens in common, hash) of the cached child that shares the most with `tokens`."""
        children = self._children.get(parent, {})
        matches = ((_common_length(tokens, other), child) for child, other in children.items() if is_cached(child))
        return max(matches, default=(0, b""))


def _common_length(a: "array[int]", b: "array[int]") -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
