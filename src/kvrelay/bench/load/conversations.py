"""Agent-like conversations: each turn's prompt is the history, the real reply, and some new tokens."""

import random
from dataclasses import dataclass

import numpy as np

from kvrelay.bench.load.calls import Call, Exchange
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.errors import KvRelayError


@dataclass(frozen=True, slots=True, kw_only=True)
class Multiturn:
    conversations: int
    first_tokens: int
    turns: int
    """Follow-ups, after the opening request."""
    input_tokens: int
    output_tokens: int
    concurrency: int
    order: str
    """Which waiting conversation speaks next: the one that has waited longest (`round-robin`), or any (`random`)."""
    servers: int

    @property
    def final_tokens(self) -> int:
        """The length that each conversation reaches."""
        return self.first_tokens + self.output_tokens + self.turns * (self.input_tokens + self.output_tokens)


class Conversations:
    """A workload in which each turn of a conversation goes to the server after the last turn's."""

    def __init__(self, load: Multiturn, prompts: Prompts) -> None:
        self._load, self._prompts = load, prompts
        self._random = random.Random(prompts.seed)
        self._waiting = [self._call(number, 0, ()) for number in range(load.conversations)]

    def __len__(self) -> int:
        return self._load.conversations * (1 + self._load.turns)

    def take(self) -> Call | None:
        if not self._waiting:
            return None
        return self._waiting.pop(self._random.randrange(len(self._waiting)) if self._load.order == "random" else 0)

    def finish(self, exchange: Exchange) -> None:
        call, reply = exchange.call, exchange.reply.token_ids
        if len(reply) != call.max_tokens:
            raise KvRelayError(f"a reply of {call.max_tokens} tokens had {len(reply)} ids; is return_token_ids known?")
        if call.conversation is not None and call.turn < self._load.turns:
            history = (*call.pieces, np.array(reply, dtype=np.int32))
            self._waiting.append(self._call(call.conversation, call.turn + 1, history))

    def _call(self, number: int, turn: int, history: tuple[Tokens, ...]) -> Call:
        new = self._prompts.tokens(self._load.input_tokens if turn else self._load.first_tokens, "turn", number, turn)
        return Call((*history, new), self._load.output_tokens, server=number + turn, conversation=number, turn=turn)
