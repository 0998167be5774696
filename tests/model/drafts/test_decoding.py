"""Speculation changes how many steps an answer takes, and nothing else."""

from dataclasses import replace

import pytest
import torch

from tests.engine.test_engine_on_gpu import ON_GPU
from tests.model.drafts.checkpoints import save_random_head
from tests.model.drafts.checks import (
    assert_drafts_are_right,
    assert_drafts_are_right_under_pressure,
    assert_right,
    counts,
    greedy,
)
from tests.model.drafts.references import PlainEagle3
from tests.support.drafts import KNOWN_PROMPTS, eagle3
from tests.support.models import edited_copy, random_prompt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("pair", "budget"), [("llama", 8192), ("llama", 23), ("gemma3_text", 23), ("glm4_moe", 23)], indirect=["pair"]
)
def test_tokens_and_drafts_equal_the_references_in_a_batch(budget, pair, start_engine):
    engine = start_engine(pair.model, speculative_config=pair.config, max_num_tokens=budget, overlap=True)
    prompts = [KNOWN_PROMPTS[0], KNOWN_PROMPTS[-1], random_prompt(1), random_prompt(47)]

    for prompt, answer in zip(prompts, engine.generate_all(prompts, max_tokens=20), strict=True):
        assert len(answer.tokens) == 20
        assert_right(pair, prompt, answer)
    assert counts(engine)[0] >= 10
    assert engine.metric("pages_in_use") == 0


def test_the_head_need_not_lay_a_step_out_as_the_model_does(dense, start_engine):
    engine, prompts = start_engine(dense.model, speculative_config=dense.config, overlap=True), KNOWN_PROMPTS[:2]
    executor = engine.engine._executor
    runner, padding = executor._drafter.runner, executor.memory.scratch_chunk()
    pack = runner.pack
    runner.pack = lambda chunks: pack([*chunks, padding])  # as for a graph: it goes before the longer chunks

    for prompt, answer in zip(prompts, engine.generate_all(prompts, max_tokens=12), strict=True):
        assert_right(dense, prompt, answer)


@pytest.mark.parametrize("draft_len", [1, 8])
def test_other_draft_lengths(draft_len, dense, start_engine):
    engine = start_engine(dense.model, speculative_config=dense.config | {"max_draft_len": draft_len})
    assert_right(dense, KNOWN_PROMPTS[1], engine.generate(KNOWN_PROMPTS[1], max_tokens=24), draft_len)


def test_accepted_drafts_save_steps_and_are_counted(dense, start_engine):
    engine = start_engine(dense.model, speculative_config=dense.config)
    answer = engine.generate(KNOWN_PROMPTS[1], max_tokens=40)

    taken, proposed = counts(engine)
    assert len(answer.drafts) < 30
    assert 10 < taken < proposed <= 3 * len(answer.drafts)


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_a_budget_smaller_than_a_draft_still_answers(budget, dense, start_engine):
    engine, prompt = start_engine(dense.model, speculative_config=dense.config, max_num_tokens=budget), KNOWN_PROMPTS[0]
    assert engine.generate(prompt, max_tokens=12).tokens == greedy(dense.model, prompt, 12)


def test_preempted_requests_are_right_and_go_on_drafting_well(pair, start_engine):
    prompts = KNOWN_PROMPTS[:4]
    engine = start_engine(pair.model, speculative_config=pair.config, cache={"max_tokens": 176}, max_num_tokens=32)
    answers = engine.generate_all(prompts, max_tokens=40)

    assert engine.metric("preemptions_total") > 0
    assert [answer.tokens for answer in answers] == [greedy(pair.model, prompt, 40) for prompt in prompts]
    assert counts(engine)[0] > 50
    assert_drafts_are_right_under_pressure(pair, prompts[-1], answers[-1])
    assert engine.metric("pages_in_use") == 0


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.2, "seed": 3},
        {"temperature": 0.3, "seed": 4, "top_k": 3, "top_p": 0.8, "min_p": 0.1},
        {"repetition_penalty": 1.3},
        {"presence_penalty": 0.5, "frequency_penalty": 1.0},
        {"logit_bias": {5: 4.0}},
    ],
    ids="+".join,
)
def test_sampling_and_logprobs_equal_those_without_speculation(sampling, dense, start_engine):
    on, off = start_engine(dense.model, speculative_config=dense.config, overlap=True), start_engine(dense.model)
    prompts = KNOWN_PROMPTS[:3]
    got, expected = (engine.generate_all(prompts, max_tokens=30, logprobs=2, **sampling) for engine in (on, off))

    assert [answer.tokens for answer in got] == [answer.tokens for answer in expected]
    assert values(got) == pytest.approx(values(expected), abs=2e-3)
    assert [answer.tokens for answer in got] != [greedy(dense.model, prompt, 30) for prompt in prompts]
    assert counts(on)[0] > 0
    assert_drafts_are_right(dense, KNOWN_PROMPTS[1], got[1])


def values(answers):
    steps = [step for answer in answers for step in answer.logprobs]
    return [value for step in steps for value in (step.chosen, *(value for _, value in step.top))]


@pytest.mark.parametrize("overlap", [False, True])
def test_an_answer_ends_at_any_token_of_an_accepted_run(overlap, dense, start_engine):
    on, off = start_engine(dense.model, speculative_config=dense.config, overlap=overlap), start_engine(dense.model)
    prompt = KNOWN_PROMPTS[1]
    tokens = greedy(dense.model, prompt, 9)
    limits = [{"max_tokens": count} for count in range(1, 10)]
    limits += [{"max_tokens": 20, "stop_token_ids": [token]} for token in tokens]
    limits += [{"max_tokens": 20, "stop_token_ids": tokens[3:], "min_tokens": count} for count in range(3, 8)]

    for limit in limits:
        got, expected = on.generate(prompt, **limit), off.generate(prompt, **limit)
        assert (got.tokens, got.finish_reason) == (expected.tokens, expected.finish_reason), limit
    assert counts(on)[0] > len(limits)


@pytest.mark.parametrize("limit", [{"max_seq_len": 48}, {"cache": {"max_tokens": 48}}], ids="+".join)
def test_drafts_stop_short_of_the_end_of_the_context(limit, dense, start_engine):
    on, off = start_engine(dense.model, speculative_config=dense.config, **limit), start_engine(dense.model, **limit)
    got, expected = (engine.generate(KNOWN_PROMPTS[1], max_tokens=None) for engine in (on, off))

    assert got.finish_reason == "length"
    assert got.tokens == expected.tokens


def test_a_head_narrower_than_its_target_with_fewer_query_heads(dense, start_engine, tmp_path):
    shape = {"hidden_size": 32, "target_hidden_size": 64, "num_attention_heads": 2}
    head = save_random_head(edited_copy(dense.head, tmp_path, **shape), dense.model)
    engine = start_engine(dense.model, speculative_config=eagle3(head))

    narrow = replace(dense, reference=PlainEagle3(dense.model, head))
    assert_right(narrow, KNOWN_PROMPTS[1], engine.generate(KNOWN_PROMPTS[1]))


def test_dummy_weights_serve_the_same_tokens_with_and_without_a_head(pair, start_engine):
    on, off = (start_engine(pair.model, load_format="dummy", speculative_config=c) for c in (pair.config, None))
    assert on.generate(KNOWN_PROMPTS[1]).tokens == off.generate(KNOWN_PROMPTS[1]).tokens
    assert counts(on)[1] > 0


@pytest.mark.gpu
def test_a_step_with_drafts_and_penalties_is_queued_without_a_wait(dense, start_engine):
    engine = start_engine(dense.model, speculative_config=dense.config, **ON_GPU)
    options = {"max_tokens": 20, "presence_penalty": 0.01, "logit_bias": {5: -1.0}, "bad_sequences": ((6,),)}
    torch.cuda.set_sync_debug_mode("error")  # it lets waits for events pass, which come once all is queued
    try:
        answers = engine.generate_all(KNOWN_PROMPTS[:3], **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    expected = start_engine(dense.model).generate_all(KNOWN_PROMPTS[:3], **options)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    assert counts(engine)[0] > 0
