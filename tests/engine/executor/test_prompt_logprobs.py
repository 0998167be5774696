import pytest
import torch

from kvrelay.core.request import CachedTokens
from tests.support.engines import whole_blocks
from tests.support.models import random_prompt, reference_model


def expected_scores(model, prompt):
    logprobs = reference_model(model)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0].tolist(), logprobs.argmax(-1).tolist()


@pytest.mark.parametrize("length", [1, 2, 300])
def test_a_prompt_is_scored_in_full_even_if_it_is_cached(length, gemma, start_engine):
    engine, prompt = start_engine(gemma, max_num_tokens=150, overlap=True), random_prompt(length)
    first, again = (engine.generate(prompt, prompt_logprobs=1) for _ in range(2))

    chosen, likeliest = expected_scores(gemma, prompt)
    for answer in (first, again):
        assert [score.chosen for score in answer.prompt_logprobs] == pytest.approx(chosen, abs=2e-3)
        assert [score.top[0][0] for score in answer.prompt_logprobs] == likeliest
        assert answer.cached == CachedTokens()
    assert engine.generate(prompt).cached.total >= whole_blocks(prompt)


def test_scores_survive_preemption(llama, start_engine):
    engine = start_engine(llama, cache={"max_tokens": 160}, max_num_tokens=4)
    stream, prompt = engine.submit(random_prompt(15, seed=1), max_tokens=100), random_prompt(140)
    scored = engine.submit(prompt, max_tokens=2, prompt_logprobs=0)
    engine.finish(stream, scored)

    assert engine.metric("preemptions_total") > 0
    chosen, _ = expected_scores(llama, prompt)
    assert [score.chosen for score in scored.prompt_logprobs] == pytest.approx(chosen, abs=2e-3)
