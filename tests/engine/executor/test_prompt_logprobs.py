import pytest
import torch

from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from tests.engine.handoff.test_handoff import hand_off
from tests.engine.test_engine_on_gpu import ON_GPU
from tests.support.drafts import eagle3, save_eagle3_head
from tests.support.engines import whole_blocks
from tests.support.models import random_prompt, reference_model


def check_scores(answer, model, prompt):
    logprobs = reference_model(model)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    chosen, scores = logprobs.gather(1, torch.tensor(prompt[1:], dtype=torch.long)[:, None]), answer.prompt_logprobs
    assert [score.chosen for score in scores] == pytest.approx(chosen[:, 0].tolist(), abs=2e-3)
    assert [score.top[0][0] for score in scores] == logprobs.argmax(-1).tolist()
    best, worst = ((logprobs >= chosen + margin).sum(-1).tolist() for margin in (2e-3, -2e-3))
    assert all(low < score.rank <= high for low, score, high in zip(best, scores, worst, strict=True))


@pytest.mark.parametrize("length", [1, 2, 300])
def test_a_prompt_is_scored_in_full_even_if_it_is_cached(length, gemma, start_engine):
    engine, prompt = start_engine(gemma, max_num_tokens=150, overlap=True), random_prompt(length)
    first, again = (engine.generate(prompt, prompt_logprobs=1) for _ in range(2))

    for answer in (first, again):
        check_scores(answer, gemma, prompt)
        assert answer.cached == CachedTokens()
    assert engine.generate(prompt).cached.total >= whole_blocks(prompt)


@pytest.mark.parametrize("tier", [{}, {"host_cache_size": "4MiB"}], ids=["recomputed", "resumed from a tier"])
def test_scores_survive_preemption(tier, llama, start_engine):
    engine = start_engine(llama, cache={"max_tokens": 160, **tier}, max_num_tokens=4)
    stream, prompt = engine.submit(random_prompt(15, seed=1), max_tokens=100), random_prompt(140)
    scored = engine.submit(prompt, max_tokens=2, prompt_logprobs=1)
    engine.finish(stream, scored)

    assert engine.metric("preemptions_total") > 0
    check_scores(scored, llama, prompt)


def check_batch(engine, model):
    """The prompts share a start with each other, and with one that is cached."""
    prompts = [random_prompt(length) for length in (1, 65, 129, 200)]
    engine.generate(prompts[2])
    for prompt, answer in zip(prompts, engine.generate_all(prompts, prompt_logprobs=1), strict=True):
        check_scores(answer, model, prompt)


@pytest.mark.parametrize("has_owners", [False, True])
def test_on_two_ranks_with_a_pool(has_owners, llama, start_engine, tmp_path):
    settings = {"tensor_parallel_size": 2, "enable_attention_dp": has_owners, "max_num_tokens": 64, "pool": tmp_path}
    check_batch(start_engine(llama, overlap=True, **settings), llama)


def test_with_drafts(llama, start_engine, tmp_path):
    head = save_eagle3_head(tmp_path, llama, [random_prompt(65)], epochs=1)
    check_batch(start_engine(llama, speculative_config=eagle3(head), max_num_tokens=64), llama)


@pytest.mark.gpu
def test_on_a_gpu(llama, start_engine):
    check_batch(start_engine(llama, **ON_GPU), llama)


@pytest.mark.mooncake
def test_after_a_hand_off(llama, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    context, generation = (start_engine(llama, cache_transceiver_config={}) for _ in range(2))
    check_scores(hand_off(context, generation, random_prompt(70), prompt_logprobs=1), llama, random_prompt(70))
