"""Times one prompt cold, on a local hit, and on a hit from another server, and checks that each was what it claims."""

from dataclasses import dataclass
from functools import partial
from itertools import count

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.bench.prompts import Tokens
from kvrelay.bench.reuse.disturbance import MAX_STREAM_TOKENS, Disturbance, stream_beside_hit
from kvrelay.bench.target import Target
from kvrelay.errors import KvRelayError

SHORT_PROMPT_TOKENS = 16
DECODE_TOKENS = 33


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
    disturbance: Disturbance | None
    """From a second hit, so that `remote_hit_s` is that of an idle server."""


class Trials:
    """`first` computes every prompt, and `second` replays it from the pool."""

    def __init__(self, first: ServerClient, second: ServerClient, target: Target) -> None:
        self._first, self._second, self._options = first, second, target.options
        self._prompts = target.prompts(first)
        self._numbers = count()

    def run(self, length: int) -> Trial:
        prompt = self._new_prompt(length)
        cold = self._compute(prompt)
        local = self._ask(self._first, prompt, DECODE_TOKENS)
        self._check_hit(length, local, "device")
        self._first.wait_for_saves()
        remote = self._replay(prompt)
        return Trial(
            cold_s=cold.first_token_s,
            local_hit_s=local.first_token_s,
            remote_hit_s=remote.first_token_s,
            decode_s=local.token_gap_s,
            cold_cached_tokens=cold.cached_tokens,
            local_cached_tokens=local.cached_tokens,
            remote_cached_tokens=remote.cached_tokens,
            disturbance=self._disturb(self._only_in_pool(prompt)),
        )

    def short_decode_s(self) -> float:
        return self._ask(self._first, self._new_prompt(SHORT_PROMPT_TOKENS), DECODE_TOKENS).token_gap_s

    def _compute(self, prompt: Tokens) -> TimedReply:
        reply = self._ask(self._first, prompt, 1)
        if reply.cached_tokens >= self._first.block_tokens:
            raise KvRelayError(f"a new prompt of {len(prompt)} tokens was not cold: {reply.usage}")
        self._first.wait_for_saves()
        return reply

    def _replay(self, prompt: Tokens) -> TimedReply:
        reply = self._ask(self._second, prompt, 1)
        if self._options.direct_reads:  # over a slower link, a server may choose to compute some or all of it
            self._check_hit(len(prompt), reply, "pool")
        return reply

    def _only_in_pool(self, replayed: Tokens) -> Tokens:
        """A prompt as long as `replayed` that the second server has to load."""
        if self._options.urls:  # the cache of somebody's running server is not ours to empty
            self._compute(fresh := self._new_prompt(len(replayed)))
            return fresh
        self._second.wait_for_saves()
        self._second.reset_cache()
        return replayed

    def _disturb(self, prompt: Tokens) -> Disturbance | None:
        room = (self._second.card.get("max_model_len") or MAX_STREAM_TOKENS) - SHORT_PROMPT_TOKENS
        fields = self._prompts.fields(self._second, self._new_prompt(SHORT_PROMPT_TOKENS), min(room, MAX_STREAM_TOKENS))
        replies = stream_beside_hit(self._second, fields, partial(self._replay, prompt))
        self._second.wait_for_saves()
        return Disturbance.of(*replies)

    def _new_prompt(self, length: int) -> Tokens:
        return self._prompts.tokens(length, "reuse", next(self._numbers))

    def _ask(self, server: ServerClient, prompt: Tokens, max_tokens: int) -> TimedReply:
        return server.stream(**self._prompts.fields(server, prompt, max_tokens))

    def _check_hit(self, length: int, reply: TimedReply, source: str) -> None:
        block = self._first.block_tokens
        expected = max(1, (length - 1) // block * block)  # the last token is always computed
        if (found := reply.cached_from(source)) < expected:
            raise KvRelayError(
                f"not a hit: {found} of {length} tokens came from the {source}, where {expected} should have; "
                f"are the cache and the pool large enough, and the pool shared? The usage was {reply.usage}"
            )
