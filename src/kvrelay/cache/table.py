"""One request as the cache sees it: its tokens, and the pages that hold their KV."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from kvrelay.core.hashing import BlockHashes, digest
from kvrelay.core.request import Request
from kvrelay.core.step import NO_PAGE


@dataclass(frozen=True, slots=True)
class Prefix:
    """The most that a request could reuse. Only the last block can be partial."""

    hashes: list[bytes]
    num_tokens: int


class Content:
    """The tokens known so far, and their hashes. It outlives preemption."""

    def __init__(self, request: Request, tokens_per_block: int) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)
        self.prompt_length = len(request.prompt)
        self.hashes = BlockHashes(tokens_per_block, request.cache_salt)
        self._size = tokens_per_block
        self.prefix = self.reusable_prefix()

    def reusable_prefix(self) -> Prefix:
        """Whole blocks short of the last token, whose logits only computing can give."""
        self.hashes.extend(self.tokens, len(self.tokens))
        blocks = (len(self.tokens) - 1) // self._size
        return Prefix(self.hashes.whole[:blocks], blocks * self._size)

    def suspended_prefix(self, num_tokens: int) -> Prefix:
        """Exactly `num_tokens`. The partial block's hash is private, as the request will write on in its page."""
        blocks = num_tokens // self._size
        last = digest(parent=self.hashes.parent_of(blocks), request=self.request.id, tokens=num_tokens)
        return Prefix([*self.hashes.whole[:blocks], last], num_tokens)

    def block_tokens(self, block: int, end: int) -> "array[int]":
        """The tokens of `block` that lie before position `end`."""
        return self.tokens[block * self._size : min(end, (block + 1) * self._size)]


class PageTable:
    """The pages that a request holds, from one admission to its release."""

    def __init__(self, content: Content, num_groups: int, num_blocks: int, num_published: int) -> None:
        self.content = content
        self.pages = tuple(array("i", [NO_PAGE]) * num_blocks for _ in range(num_groups))
        self.num_published = num_published
        self.on_probation = False

    @property
    def num_blocks(self) -> int:
        return len(self.pages[0])

    def tails_first(self) -> Iterator[int]:
        """A head is worth more than its tail: it is shared more widely, and the tail is useless without it."""
        for pages in zip(*map(reversed, self.pages), strict=True):
            yield from (page for page in pages if page != NO_PAGE)
