"""Times one prompt cold, on a local hit, and on a hit from another server, and checks that each was what it claims."""

import random
import time
import uuid
from dataclasses import dataclass

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.errors import KvRelayError

SHORT_PROMPT_TOKENS = 16
DECODE_TOKENS = 33
PEER_BLOCK_TOKENS = 256
"""Allowed for on a server that does not state its block size."""
PEER_SAVE_WAIT_S = 2
"""Given to a server that does not say when its saves are done."""


@dataclass(frozen=True, slots=True)
class Trial:
    cold_s: float
    local_hit_s: float
    remote_hit_s: float
    decode_s: float
    """A token's time at batch 1, after this prompt."""
    cold_cached_tokens: int
    local_cached_tokens: int
    remote_cached_tokens: int


class Trials:
    """`first` computes every prompt, and `second` replays it from the pool."""

    def __init__(self, first: ServerClient, second: ServerClient, vocab_size: int, seed: int) -> None:
        self._first, self._second = first, second
        self._card = first.model_card()
        self._block_tokens = self._card.get("engine", {}).get("tokens_per_block", PEER_BLOCK_TOKENS)
        self._tokens = range(vocab_size)
        self._random = random.Random(seed)
        self._salt = uuid.uuid4().hex  # the prompts are the same in every run, and must still be cold

    def run(self, length: int) -> Trial:
        prompt = self._random.choices(self._tokens, k=length)
        cold = self._ask(self._first, prompt, 1)
        self._wait_for_saves()
        local = self._ask(self._first, prompt, DECODE_TOKENS)
        self._wait_for_saves()
        remote = self._ask(self._second, prompt, 1)
        self._check(length, cold, local, remote)
        return Trial(
            cold_s=cold.first_token_s,
            local_hit_s=local.first_token_s,
            remote_hit_s=remote.first_token_s,
            decode_s=local.token_gap_s,
            cold_cached_tokens=cold.cached_tokens,
            local_cached_tokens=local.cached_tokens,
            remote_cached_tokens=remote.cached_tokens,
        )

    def short_decode_s(self) -> float:
        prompt = self._random.choices(self._tokens, k=SHORT_PROMPT_TOKENS)
        return self._ask(self._first, prompt, DECODE_TOKENS).token_gap_s

    def _ask(self, server: ServerClient, prompt: list[int], max_tokens: int) -> TimedReply:
        fields = {"model": self._card["id"], "cache_salt": self._salt, "temperature": 0, "ignore_eos": True}
        return server.stream(prompt=prompt, max_tokens=max_tokens, **fields)

    def _wait_for_saves(self) -> None:
        if "engine" in self._card:
            self._first.wait_for_saves()
        else:
            time.sleep(PEER_SAVE_WAIT_S)

    def _check(self, length: int, cold: TimedReply, local: TimedReply, remote: TimedReply) -> None:
        if cold.cached_tokens >= self._block_tokens:
            raise KvRelayError(f"a new prompt of {length} tokens was not cold: {cold.usage}")
        expected = max(1, (length - 1) // self._block_tokens * self._block_tokens)  # the last token is always computed
        for reply, source in ((local, "device"), (remote, "pool")):
            if (found := reply.cached_from(source)) < expected:
                raise KvRelayError(
                    f"not a hit: {found} of {length} tokens came from the {source}, where {expected} should have; "
                    f"are the cache and the pool large enough, and the pool shared? The usage was {reply.usage}"
                )
