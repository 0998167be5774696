"""What one endless cache, shared by all servers and filled in no time, would have served."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import takewhile

import numpy as np

from kvrelay.bench.load.calls import Exchange
from kvrelay.bench.prompts import Tokens


def ideal_hits(exchanges: Iterable[Exchange], block_tokens: int) -> list[int]:
    """For each exchange, the tokens of its prompt that lie in whole blocks which earlier ones computed."""
    computed: set[bytes] = set()
    hits = []
    for exchange in exchanges:
        # A reply's last token is never fed back, so it has no KV.
        reply = np.array(exchange.reply.token_ids[:-1], dtype=np.int32)
        blocks = list(_block_names(np.concatenate([*exchange.call.pieces, reply]), block_tokens))
        reusable = blocks[: (exchange.call.prompt_tokens - 1) // block_tokens]  # the last token is always computed
        hits.append(block_tokens * len(list(takewhile(computed.__contains__, reusable))))
        computed.update(blocks)
    return hits


def _block_names(tokens: Tokens, block_tokens: int) -> Iterator[bytes]:
    """Not the server's own hashing, whose faults would then go unseen."""
    prefix = blake2b(digest_size=16)
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        prefix.update(tokens[end - block_tokens : end].tobytes())
        yield prefix.digest()
