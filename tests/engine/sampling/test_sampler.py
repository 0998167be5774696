"""The sampler against transformers' logits processors, and through whole engines."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import Draw
from kvrelay.engine.sampling.sampler import sample
from kvrelay.errors import RequestError
from tests.support.models import random_prompt, reference_model, reference_tokens, save_tiny_model

PROMPT = random_prompt(40)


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

    tokens = sample(logits.expand(8000, -1), [Draw(params, seed % 80, seed // 80) for seed in range(8000)])

    shares = tokens.bincount(minlength=12) / 8000
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.02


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
        draw = Draw(SamplingParams(temperature=0, **options), 0, generated=3, history=[2, 2, 2, 0, 0, 1])
        return sample(torch.tensor([[3.0, 2.5, 1.25]]), [draw]).item()

    assert [chosen(frequency_penalty=penalty) for penalty in (0.25, 1, 2)] == [0, 1, 2]
    assert [chosen(presence_penalty=penalty) for penalty in (1.5, 2)] == [0, 2]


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
