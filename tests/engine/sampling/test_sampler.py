"""The sampler against transformers' logits processors, and through whole engines."""

from array import array
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import Chunk, Draw
from kvrelay.engine.sampling.sampler import Sampler
from kvrelay.errors import RequestError
from tests.engine.test_engine_on_gpu import ON_GPU
from tests.model.drafts.test_grammars import dictate_drafts
from tests.support.drafts import KNOWN_PROMPTS, eagle3, save_eagle3_head
from tests.support.models import random_prompt, reference_model, reference_tokens, save_tiny_model

PROMPT = random_prompt(40)
CPU = torch.device("cpu")


def last_token_of(request_id, draw, length=None):
    return Chunk(request_id, (length or 1 + draw.generated) - 1, array("i", [0]), (), (draw,))


def sample(logits, chunks, sampler=None):
    sampler = sampler or Sampler(100, 0, logits.shape[1], CPU)
    return sampler.sample(logits, chunks, torch.zeros(1, dtype=torch.int64), None)


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 3, "top_p": 0.9, "min_p": 0.5},
            [TemperatureLogitsWarper(3.0), TopPLogitsWarper(0.9), MinPLogitsWarper(0.5)],
        ),
        (
            {"temperature": 2, "top_k": 6, "top_p": 0.8},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(6), TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_samples_from(options, warpers):
    logits = scores = torch.randn((1, 12), generator=torch.Generator().manual_seed(0))
    for warper in warpers:
        scores = warper(None, scores)
    expected, params = scores.softmax(-1)[0], SamplingParams(**options)

    chunks = [last_token_of(seed, Draw(params, seed, position)) for seed in range(80) for position in range(100)]
    tokens = sample(logits.expand(8000, -1), chunks)

    shares = tokens.bincount(minlength=12) / 8000
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.02


def test_draws_are_even_over_a_large_vocabulary_and_unrelated_between_seeds_and_positions():
    seeds, size = [*range(20), *(seed << 32 for seed in range(1, 19)), -2, 2**63], 4096
    draws = [(index, Draw(SamplingParams(), seed, at)) for index, seed in enumerate(seeds) for at in range(50)]
    tokens = sample(torch.zeros(len(draws), size), [last_token_of(*each) for each in draws])

    assert len(tokens.unique()) == pytest.approx(size * (1 - (1 - 1 / size) ** len(draws)), rel=0.03)
    for bins in (tokens % 16, tokens // 256):
        assert ((bins.bincount() - 125) ** 2 / 125).sum() < 37.7  # chi-squared, at 0.1%


def test_a_seed_fixes_the_answer_whatever_the_batch_the_cache_and_preemption(llama, start_engine):
    options = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 40}
    alone = start_engine(llama).generate(PROMPT, seed=5, **options)
    crowded = start_engine(llama, cache={"max_tokens": 160}, max_num_tokens=9, overlap=True)
    answers = [crowded.submit(PROMPT, seed=seed, **options) for seed in (None, None, 6, 5)]
    crowded.finish(*answers)

    assert answers[-1].tokens == alone.tokens
    assert len({tuple(answer.tokens) for answer in answers}) == 4
    assert crowded.metric("preemptions_total") > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_the_repetition_penalty_equals_transformers(overlap, llama, start_engine):
    expected = (
        reference_model(llama)
        .generate(
            torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.5, eos_token_id=None, do_sample=False
        )[0, 40:]
        .tolist()
    )
    assert (
        start_engine(llama, overlap=overlap).generate(PROMPT, max_tokens=60, repetition_penalty=1.5).tokens == expected
    )
    assert expected != reference_tokens(llama, PROMPT, 60)


def test_presence_and_frequency_count_generated_tokens_only():
    def chosen(**options):
        draw = Draw(SamplingParams(temperature=0, **options), 0, generated=3, history=array("i", [2, 2, 2, 0, 0, 1]))
        return sample(torch.tensor([[3.0, 2.5, 1.25]]), [last_token_of(0, draw, 6)]).item()

    assert [chosen(frequency_penalty=penalty) for penalty in (0.25, 1, 2)] == [0, 1, 2]
    assert [chosen(presence_penalty=penalty) for penalty in (1.5, 2)] == [0, 2]


FEW = 8
"""With so few tokens to choose from, every count matters."""
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": -0.3, "frequency_penalty": 0.9, "logit_bias": {5: 0.5}}


def penalised(scores, prompt, reply):
    """transformers' repetition penalty, and the others as OpenAI defines them."""
    scores = RepetitionPenaltyLogitsProcessor(1.1)(torch.tensor([[*prompt, *reply]]), scores[None].clone())[0]
    for token, count in Counter(reply).items():
        scores[token] -= -0.3 + 0.9 * count
    scores[5] += 0.5
    return int(scores.argmax())


def test_a_slot_that_was_lost_is_filled_again():
    sampler, params = Sampler(2, 0, 16, CPU), SamplingParams(temperature=0, **PENALTIES)
    histories, generator = [array("i", [first, 9, 9]) for first in range(3)], torch.Generator().manual_seed(0)
    for request in torch.randint(3, (200,), generator=generator).tolist():
        history, logits = histories[request], torch.randn((1, 16), generator=generator)
        chunk = last_token_of(request, Draw(params, 0, len(history) - 3, history=history), len(history))
        history.append(sample(logits, [chunk], sampler).item())
        assert history[-1] == penalised(logits[0], history[:3], history[3:-1])


@torch.no_grad()
def penalised_reply(model, prompt):
    reply = []
    for _ in range(24):
        logits = reference_model(model)(torch.tensor([prompt + reply])).logits[0, -1]
        reply.append(penalised(logits[:FEW], [token for token in prompt if token < FEW], reply))
    return reply


@pytest.mark.parametrize(
    "place", [ON_GPU | {"device": "cpu"}, pytest.param(ON_GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
@pytest.mark.parametrize("has_drafts", [False, True])
def test_penalties_count_drafts_and_a_token_that_is_still_being_drawn(has_drafts, place, llama, start_engine, tmp_path):
    prompts, plans = KNOWN_PROMPTS[3:5], []
    replies = [penalised_reply(llama, prompt) for prompt in prompts]
    head = {"speculative_config": eagle3(save_eagle3_head(tmp_path, llama, prompts))} if has_drafts else {}
    engine = start_engine(llama, overlap=True, **place, **head)
    if has_drafts:
        dictate_drafts(engine, replies)
    launch = engine.engine._executor.launch
    engine.engine._executor.launch = lambda plan: plans.append(plan) or launch(plan)

    answers = engine.generate_all(prompts, max_tokens=24, allowed_token_ids=range(FEW), **PENALTIES)

    assert [answer.tokens for answer in answers] == replies
    decodes = [chunk for plan in plans[:-2] for chunk in plan.chunks if chunk.start >= len(prompts[chunk.request_id])]
    assert {chunk.fed_by is not None for chunk in decodes} == {True}
    assert (engine.metric("draft_tokens_accepted_total") > 24) == has_drafts


@pytest.mark.parametrize("overlap", [False, True])
def test_the_end_token_stops_a_request_unless_ignored_or_too_early(overlap, llama, start_engine, tmp_path):
    free = reference_tokens(llama, PROMPT, 12)
    engine = start_engine(save_tiny_model(tmp_path, eos_token_id=free[3]), overlap=overlap)

    stopped, ignored = (engine.generate(PROMPT, max_tokens=12, ignore_eos=ignore) for ignore in (False, True))
    held = engine.generate(PROMPT, max_tokens=12, ignore_eos=False, min_tokens=6, logit_bias={free[3]: 100})

    assert (stopped.tokens, stopped.finish_reason) == (free[:4], "stop")
    assert (ignored.tokens, ignored.finish_reason) == (free, "length")
    assert held.tokens.index(free[3]) == 6
    assert engine.metric("pages_in_use") == 0


@pytest.mark.parametrize(("settings", "length"), [({"max_seq_len": 50}, 10), ({"cache": {"max_tokens": 64}}, 25)])
def test_with_no_limit_a_reply_fills_the_context_or_the_cache(settings, length, llama, start_engine):
    answer = start_engine(llama, **settings).generate(PROMPT, max_tokens=None)
    assert (answer.tokens, answer.finish_reason) == (reference_tokens(llama, PROMPT, length), "length")


@pytest.mark.parametrize(
    "options",
    [{"temperature": float("nan")}, {"top_p": 1.5}, {"top_k": 1.5}, {"max_tokens": 0}, {"seed": True}, {"stop": [""]}],
)
def test_a_bad_value_names_its_field(options):
    with pytest.raises(RequestError) as error:
        SamplingParams(**options)
    assert [error.value.field] == list(options)
