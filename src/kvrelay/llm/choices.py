"""Several replies to one prompt. Each is a request of its own, and the cache lets them share the prompt."""

from dataclasses import replace
from hashlib import blake2b

from kvrelay.core.sampling import SamplingParams

MAX_N = 128


def params_of_choice(params: SamplingParams, index: int) -> SamplingParams:
    """The first choice equals the reply that `n` of 1 would give."""
    if params.seed is None or index == 0:
        return params
    # Not `seed + index`, which would give requests with neighbouring seeds most of their choices in common.
    digest = blake2b(b"%d:%d" % (params.seed, index), digest_size=7).digest()
    return replace(params, seed=int.from_bytes(digest))
