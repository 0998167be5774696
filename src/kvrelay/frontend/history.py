"""The tokens of recent requests, kept to tell how far a new prompt follows one of them."""

import secrets
import threading
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from kvrelay.core.hashing import digest
from kvrelay.core.request import Request
from kvrelay.system.sizes import MIB

MAX_TURNS = 4096
MAX_BYTES = 64 * MIB
_SALT_BYTES, _ROOT_BYTES, _TOKEN_BYTES = 16, 32, 4


class Turn(NamedTuple):
    """Turns sort by their content, so the one that shares the most with another is next to it."""

    content: bytes
    """Digests of the salt and of the adapter, then the tokens. Each image's first token is a piece of its digest."""
    request_id: int
    conversation: bytes | None
    has_images: bool = False

    @classmethod
    def of(cls, request: Request) -> Self:
        tokens = array("I", request.prompt)
        for image in request.images:
            tokens[image.start] = int.from_bytes((image.digest or secrets.token_bytes())[:_TOKEN_BYTES])
        salt, name = request.cache_salt, request.conversation_id
        conversation = None if name is None else digest(salt=salt, conversation=name)
        root = digest(salt=salt)[:_SALT_BYTES] + digest(adapter=request.adapter)[_SALT_BYTES:]
        return cls(root + tokens.tobytes(), request.id, conversation, bool(request.images))

    def followed_by(self, reply: Sequence[int]) -> Self:
        return self._replace(content=self.content + array("I", reply).tobytes())

    @property
    def num_tokens(self) -> int:
        return (len(self.content) - _ROOT_BYTES) // _TOKEN_BYTES


class Overlap(NamedTuple):
    """Of a prompt and an earlier turn."""

    shared_tokens: int
    earlier_tokens: int
    has_same_root: bool


class Precedents(NamedTuple):
    last: Overlap | None
    """With the last turn of the prompt's conversation."""
    nearest: Overlap | None
    """With the turn that shares the most with it, of those with its salt and adapter."""


class History:
    """Safe to use from any thread. The oldest turns are forgotten first."""

    def __init__(self, max_turns: int = MAX_TURNS, max_bytes: int = MAX_BYTES) -> None:
        self._max_turns, self._max_bytes = max_turns, max_bytes
        self._by_age: OrderedDict[int, Turn] = OrderedDict()
        self._sorted: list[Turn] = []
        self._last: dict[bytes | None, Turn] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, turn: Turn) -> None:
        with self._lock:
            # A conversation would otherwise be held once for each of its turns.
            for other in self._neighbours(turn):
                if other.conversation == turn.conversation and turn.content.startswith(other.content):
                    self._forget(other)
            insort(self._sorted, turn)
            self._by_age[turn.request_id] = turn
            self._bytes += len(turn.content)
            if turn.conversation is not None:
                self._last[turn.conversation] = turn
            while len(self._by_age) > self._max_turns or self._bytes > self._max_bytes:
                self._forget(next(iter(self._by_age.values())))

    def precedents(self, turn: Turn) -> Precedents:
        with self._lock:
            last, neighbours = self._last.get(turn.conversation), self._neighbours(turn)
        overlaps = (overlap for other in neighbours if (overlap := _overlap(turn, other)).shared_tokens)
        # Of two that share as much, the shorter may be one that the prompt continues.
        nearest = max(overlaps, key=lambda each: (each.shared_tokens, -each.earlier_tokens), default=None)
        return Precedents(last and _overlap(turn, last), nearest)

    def last_tokens(self, start: Turn) -> list[int] | None:
        """Of the last turn of `start`'s conversation, if it continues `start` and its tokens say all of it."""
        with self._lock:
            last = self._last.get(start.conversation)
        if last is None or last.has_images or not last.content.startswith(start.content):
            return None
        return array("I", last.content[_ROOT_BYTES:]).tolist()

    def delete(self, start: Turn) -> None:
        """Forgets the turns that begin with `start`."""
        with self._lock:
            for turn in [each for each in self._sorted if each.content.startswith(start.content)]:
                self._forget(turn)

    def delete_salt(self, turn: Turn) -> None:
        """Forgets the turns that have its salt, under any adapter that there has been."""
        self.delete(turn._replace(content=turn.content[:_SALT_BYTES]))

    def _neighbours(self, turn: Turn) -> list[Turn]:
        index = bisect_left(self._sorted, turn)
        return self._sorted[max(0, index - 1) : index + 1]

    def _forget(self, turn: Turn) -> None:
        del self._sorted[bisect_left(self._sorted, turn)], self._by_age[turn.request_id]
        self._bytes -= len(turn.content)
        if self._last.get(turn.conversation) is turn:
            del self._last[turn.conversation]


def _overlap(turn: Turn, earlier: Turn) -> Overlap:
    if turn.content[:_ROOT_BYTES] != earlier.content[:_ROOT_BYTES]:
        return Overlap(0, earlier.num_tokens, False)
    count = min(turn.num_tokens, earlier.num_tokens)
    ours, theirs = (np.frombuffer(each.content, np.uint32, count, _ROOT_BYTES) for each in (turn, earlier))
    differs = ours != theirs
    return Overlap(int(differs.argmax()) if differs.any() else count, earlier.num_tokens, True)
