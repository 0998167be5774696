"""`prompt_logprobs`, in vLLM's shape: for each prompt token, a map from token ids to their scores."""

from collections.abc import Sequence

import msgspec

from kvrelay.core.request import Logprobs
from kvrelay.frontend.generation import Generation
from kvrelay.frontend.text.tokenizer import Tokenizer
from kvrelay.server.fields import JsonObject
from kvrelay.server.logprobs import finite, spell


def prompt_scores(generation: Generation, count: int, tokenizer: Tokenizer) -> list[msgspec.Raw | None]:
    """Each token's map is encoded at once, since as objects a long prompt's would take several times the memory."""
    scores: Sequence[Logprobs] = generation.prompt_logprobs or ()
    scored = zip(generation.request.prompt[1:], scores, strict=True)
    maps = (_scores_at(token, logprobs, count, tokenizer) for token, logprobs in scored)
    return [None, *(msgspec.Raw(msgspec.json.encode(each)) for each in maps)]


def _scores_at(token: int, logprobs: Logprobs, count: int, tokenizer: Tokenizer) -> dict[int, JsonObject]:
    """The prompt's own token comes first."""
    ranked = [(token, logprobs.chosen, logprobs.rank)]
    ranked += [(other, logprob, rank) for rank, (other, logprob) in enumerate(logprobs.top[:count], 1)]
    return {
        each: {"logprob": finite(logprob), "rank": rank, "decoded_token": spell(tokenizer, each)}
        for each, logprob, rank in ranked
    }
