"""What every kind of model must show. `expect(prompt, count)` gives the reference's tokens."""

import torch

from kvrelay.core.request import CachedTokens
from tests.support.engines import whole_blocks
from tests.support.models import random_prompt, reference_tokens


@torch.no_grad()
def uncached_tokens(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]


def check_preempted(start_engine, model, expect, **settings):
    """Three prompts fit in the cache, and their replies do not."""
    engine = start_engine(model, cache={"max_tokens": 96}, **settings)
    prompts = [random_prompt(28, seed) for seed in range(3)]
    answers = engine.generate_all(prompts, max_tokens=10)
    assert [answer.tokens for answer in answers] == [expect(prompt, 10) for prompt in prompts]
    assert engine.metric("preemptions_total")


def check_shared(writer, reader, prompts, expect):
    """The engines have one pool."""
    cold, hits = (engine.generate_all(prompts, max_tokens=12) for engine in (writer, reader))
    expected = [expect(prompt, 12) for prompt in prompts]
    assert [answer.tokens for answer in cold] == expected
    assert [answer.tokens for answer in hits] == expected
    assert [answer.cached for answer in cold] == [CachedTokens()] * len(prompts)
    assert [answer.cached for answer in hits] == [CachedTokens(pool=whole_blocks(prompt)) for prompt in prompts]


def check_handed_off(start_engine, model, prompts, expect):
    """From one rank to two, and from two to one. The servers' secret must be set."""
    one, two = (start_engine(model, cache_transceiver_config={}, tensor_parallel_size=size) for size in (1, 2))
    for context, generation, prompt in zip((one, two), (two, one), prompts, strict=True):
        prefill, before = context.submit(prompt, hands_off=True), generation.metric("prompt_tokens_computed_total")
        context.finish(prefill)
        assert generation.generate(prompt, ticket=prefill.ticket).tokens == expect(prompt, 8)
        assert generation.metric("prompt_tokens_computed_total") - before == len(prompt) - whole_blocks(prompt)


def check_followed_and_apart(start_engine, model, other, prompt, pool):
    """`other` is `model` with a config that means other KV."""
    start_engine(model, pool=pool).generate(prompt)
    answer = start_engine(other, pool=pool).generate(prompt)
    assert (answer.tokens, answer.cached) == (reference_tokens(other, prompt), CachedTokens())
    assert answer.tokens != reference_tokens(model, prompt)
