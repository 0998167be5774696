"""Several replies to one prompt. Each is a request of its own, and the cache lets them share the prompt."""

from dataclasses import replace
from hashlib import blake2b

from kvrelay.core.sampling import SamplingParams
from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import Job

MAX_N = 128
MAX_PROMPT_SCORES = 1 << 21
"""Over all of a request's choices, since each one's reply repeats them."""


def expand_choices(job: Job, n: int) -> list[Job]:
    """The first choice equals the reply that `n` of 1 would give. It alone scores the prompt, which is never a hit."""
    return [job, *(replace(job, params=_later_params(job.params, index)) for index in range(1, n))]


def check_prompt_scores(prompt_tokens: int, params: SamplingParams) -> None:
    """`prompt_tokens` are those of all the choices together."""
    if params.prompt_logprobs is None:
        return
    if (count := prompt_tokens * (params.prompt_logprobs + 1)) > MAX_PROMPT_SCORES:
        message = f"scoring the prompt would give {count} logprobs over all choices; the limit is {MAX_PROMPT_SCORES}"
        raise RequestError("prompt_logprobs", message)


def _later_params(params: SamplingParams, index: int) -> SamplingParams:
    if params.seed is None and params.prompt_logprobs is None:
        return params
    return replace(params, seed=None if params.seed is None else _seed_of(params.seed, index), prompt_logprobs=None)


def _seed_of(seed: int, index: int) -> int:
    # Not `seed + index`, which would give requests with neighbouring seeds most of their choices in common.
    return int.from_bytes(blake2b(b"%d:%d" % (seed, index), digest_size=7).digest())
