"""One request as the cache sees it: its tokens, and the pages that hold their KV."""

import secrets
from array import array
from dataclasses import dataclass
from itertools import chain

from kvrelay.connector import tenant_of
from kvrelay.core.hashing import BlockHashes, digest
from kvrelay.core.request import Request
from kvrelay.core.step import NO_PAGE, StatePages
from kvrelay.core.traits import ModelTraits


@dataclass(frozen=True, slots=True)
class Prefix:
    """The most that a request could reuse. Only the last block can be partial."""

    hashes: list[bytes]
    num_tokens: int


class Content:
    """The tokens known so far, and their hashes. It outlives preemption."""

    def __init__(self, request: Request, tokens_per_block: int, traits: ModelTraits) -> None:
        self.request, self.traits = request, traits
        self.tokens = array("i", array("I", request.prompt).tobytes())  # unsigned converts thrice as fast
        self.prompt_length = len(request.prompt)
        adapter = None if request.adapter is None else traits.adapters[request.adapter]
        images = [(image.start, image.digest or secrets.token_bytes(32)) for image in request.images]
        self.hashes = BlockHashes(tokens_per_block, request.cache_salt, adapter, images, traits.max_drafts > 0)
        unnamed = (image.start for image in request.images if image.digest is None)
        self.shareable_blocks = next(unnamed, traits.max_seq_len) // tokens_per_block
        """No other request can ever have the hashes of the rest."""
        self.tenant = tenant_of(request.cache_salt)
        self.is_deleted = False
        """Its salt or its prefix was deleted after it arrived, so none of its pages is cached or saved any more."""
        self.begun_at: float | None = None
        """When it was first considered for the batch."""
        self.snapshots_wanted: dict[int, bool] = {}
        """For a hybrid model, the positions at which its state is to be kept, and whether beyond the next turn."""
        self.snapshot_at = 0
        """The one of them that is near the prompt's end."""
        self.tokens_per_block = self._size = tokens_per_block
        self.prefix = self.reusable_prefix()

    @property
    def num_reusable(self) -> int:
        """Only computing gives logits, and they are needed of the last token, or of all of a prompt to be scored."""
        is_to_be_scored = self.request.params.prompt_logprobs is not None and len(self.tokens) == self.prompt_length
        return 0 if is_to_be_scored else len(self.tokens) - 1

    def reusable_prefix(self) -> Prefix:
        self.hashes.extend(self.tokens, len(self.tokens))
        blocks = self.num_reusable // self._size
        return Prefix(self.hashes.whole[:blocks], blocks * self._size)

    def suspended_prefix(self, num_tokens: int) -> Prefix:
        """Exactly `num_tokens`. The partial block's hash is private, as the request will write on in its page."""
        blocks = num_tokens // self._size
        last = digest(parent=self.hashes.parent_of(blocks), request=self.request.id, tokens=num_tokens)
        return Prefix([*self.hashes.whole[:blocks], last], num_tokens)

    def block_tokens(self, block: int, end: int) -> "array[int]":
        """The tokens of `block` that lie before position `end`, and before any image that begins in it.

        The placeholders of all images look alike, so tokens alone say nothing of what lies behind that.
        """
        start, end = block * self._size, min(end, (block + 1) * self._size)
        for image in self.request.images:
            end = image.start if start <= image.start < end else end
        return self.tokens[start:end]


class PageTable:
    """The pages that a request holds, from one admission to its release."""

    def __init__(self, content: Content, num_groups: int, num_blocks: int, num_published: int) -> None:
        self.content = content
        self.pages = tuple(array("i", [NO_PAGE]) * num_blocks for _ in range(num_groups))
        self.num_published = num_published
        self.on_probation = False
        self.states: dict[int, array[int]] = {}
        """For a hybrid model, by block: a page for each group of state."""
        self.whole_state = -1
        """The last block at whose end a chunk has ended."""
        self.last_snapshot = 0
        """The position of the last state that was published or resumed from."""

    @property
    def num_blocks(self) -> int:
        return len(self.pages[0])

    def get(self, group: int, block: int) -> int:
        return self.pages[group][block] if group < len(self.pages) else self.states[block][group - len(self.pages)]

    def put(self, group: int, block: int, page: int) -> None:
        if group < len(self.pages):
            self.pages[group][block] = page
        else:
            self.states[block][group - len(self.pages)] = page

    def state_pages(self, start: int) -> StatePages:
        """For a chunk from `start` into the last block."""
        target = self.states[self.num_blocks - 1]
        return StatePages(self.states[(start - 1) // self.content.tokens_per_block] if start else target, target)

    def tails_first(self) -> list[int]:
        """A head is worth more than its tail: it is shared more widely, and the tail is useless without it."""
        by_block = zip(*map(reversed, self.pages), strict=True)
        return [page for page in chain(*self.states.values(), chain.from_iterable(by_block)) if page != NO_PAGE]
