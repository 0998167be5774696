"""Seeded token ids, and the request that carries them."""

import uuid
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.bench.client import ServerClient

Tokens = NDArray[np.int32]


class Prompts:
    def __init__(self, vocab_size: int, seed: int) -> None:
        self.vocab_size, self.seed = vocab_size, seed
        self._salt = uuid.uuid4().hex  # the prompts are the same in every run, and must still be cold

    def tokens(self, length: int, purpose: str, *numbers: int) -> Tokens:
        """The same for the same purpose and numbers, in whatever order they are asked for."""
        generator = np.random.default_rng([self.seed, zlib.crc32(purpose.encode()), *numbers])
        return generator.integers(self.vocab_size, size=length, dtype=np.int32)

    def fields(self, server: ServerClient, prompt: Tokens, max_tokens: int) -> dict[str, Any]:
        """Of a greedy completion of exactly `max_tokens`."""
        fixed = {"model": server.card["id"], "cache_salt": self._salt, "temperature": 0, "ignore_eos": True}
        return {"prompt": prompt.tolist(), "max_tokens": max_tokens, **fixed}
