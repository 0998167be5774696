"""Allowed tokens, bad words and a thought's budget give the reply that transformers gives under the same rules."""

from functools import cache
from itertools import pairwise

import pytest
import torch

from kvrelay.core.request import ThoughtBudget
from kvrelay.core.tickets import SECRET_VARIABLE
from tests.engine.handoff.test_handoff import hand_off
from tests.engine.sampling.test_grammar_parity import spelling_model  # noqa: F401
from tests.engine.test_engine_on_gpu import ON_GPU
from tests.support.drafts import KNOWN_PROMPTS, eagle3, save_eagle3_head
from tests.support.engines import whole_blocks
from tests.support.models import VOCAB, reference_model, reference_tokens

PROMPT = KNOWN_PROMPTS[4]
LENGTH = 20
CLOSING = 7


def generate(model, **options):
    ids = torch.tensor([PROMPT])
    options |= {"max_new_tokens": LENGTH, "do_sample": False, "eos_token_id": None}
    tokens = reference_model(model).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens[0, len(PROMPT) :].tolist()


def closing_after(model, count, closing=CLOSING):
    """The free reply's first tokens, `closing`, and what the model writes behind that."""
    start = [*reference_tokens(model, PROMPT, LENGTH)[:count], closing]
    return start + reference_tokens(model, PROMPT + start, LENGTH - len(start))


@cache
def cases(model):
    """(options, reply). The rules are made from the free reply, so that each of them bites."""
    free, end = reference_tokens(model, PROMPT, LENGTH), len(PROMPT)
    allowed = [token for token in range(VOCAB) if token not in (free[6], free[15])]
    changing = [({"allowed_token_ids": allowed}, generate(model, prefix_allowed_tokens_fn=lambda *_: allowed))]
    for words in ([free[:1]], [free[5:6]], [free[:2]], [free[7:10], free[12:14]], [free[8:12], free[14:15]]):
        changing.append(({"bad_sequences": tuple(map(tuple, words))}, generate(model, bad_words_ids=words)))
    for budget in range(5):
        opened_in_reply = ThoughtBudget(budget, tuple(free[2:4]), CLOSING)
        opened_in_prompt = ThoughtBudget(budget + 2, (0,), CLOSING, begun_at=end - 2)
        changing.append(({"thought_budget": opened_in_reply}, closing_after(model, 4 + budget)))
        changing.append(({"thought_budget": opened_in_prompt}, closing_after(model, budget)))
    assert all(reply != free for _, reply in changing)
    harmless = [
        {"bad_sequences": ((PROMPT[-1], free[0]),)},  # the word begins in the prompt
        {"thought_budget": ThoughtBudget(3, tuple(free[2:4]), closing=free[6])},  # the model ends it in time
        {"thought_budget": ThoughtBudget(0, (free[2], 0, free[3]), CLOSING)},  # it never thinks
    ]
    return changing + [(options, free) for options in harmless]


def check(engine, model):
    engine.generate(PROMPT)
    answers = [engine.submit(PROMPT, LENGTH, **options) for options, _ in cases(model)]
    engine.finish(*answers)
    assert [answer.tokens for answer in answers] == [reply for _, reply in cases(model)]
    return answers


@pytest.mark.parametrize("overlap", [False, True])
def test_in_one_batch_on_a_cached_prompt(overlap, llama, start_engine):
    answers = check(start_engine(llama, overlap=overlap), llama)
    assert min(answer.cached.total for answer in answers) >= whole_blocks(PROMPT)


def test_under_preemption(llama, start_engine):
    engine = start_engine(llama, overlap=True, cache={"max_tokens": 192})
    check(engine, llama)
    assert engine.metric("preemptions_total") > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_with_drafts(overlap, llama, start_engine, tmp_path):
    engine = start_engine(
        llama, overlap=overlap, speculative_config=eagle3(save_eagle3_head(tmp_path, llama, [PROMPT]))
    )
    check(engine, llama)
    assert engine.metric("draft_tokens_accepted_total") > len(cases(llama))


@pytest.mark.parametrize("has_owners", [False, True])
def test_on_two_ranks(has_owners, llama, start_engine):
    engine = start_engine(llama, tensor_parallel_size=2, enable_attention_dp=has_owners, overlap=True)
    check(engine, llama)


@pytest.mark.mooncake
def test_after_a_hand_off(llama, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    context, generation = (start_engine(llama, cache_transceiver_config={}) for _ in range(2))
    for options, reply in cases(llama):
        generation.engine.reset_cache()
        assert hand_off(context, generation, PROMPT, max_tokens=LENGTH, **options).tokens == reply
    assert generation.metric("handoff_pages_received_total") == 4 * len(cases(llama))


@pytest.mark.gpu
def test_on_a_gpu(llama, start_engine):
    check(start_engine(llama, **ON_GPU), llama)


def test_a_budget_holds_steps_apart_only_near_its_end(llama, start_engine):
    engine, fed = start_engine(llama, overlap=True), []
    launch = engine.engine._executor.launch
    engine.engine._executor.launch = lambda plan: fed.append(plan.chunks[0].fed_by is not None) or launch(plan)
    engine.generate(PROMPT, max_tokens=LENGTH, thought_budget=ThoughtBudget(9, (0,), CLOSING, len(PROMPT)))
    assert [step for step, is_fed in enumerate(fed) if not is_fed] == [0, 9, 10]


def test_a_random_draw_keeps_to_the_rules(llama, start_engine):
    options = {"allowed_token_ids": [4, 5, 6], "bad_sequences": ((4, 4), (5,)), "temperature": 50, "top_k": 9}
    tokens = start_engine(llama, overlap=True).generate(PROMPT, max_tokens=60, seed=1, **options).tokens
    assert set(pairwise(tokens)) == {(4, 6), (6, 4), (6, 6)}


def test_min_tokens_gives_way_if_only_a_stop_is_allowed(llama, start_engine):
    engine, options = start_engine(llama), {"stop_token_ids": [9], "min_tokens": 3, "logit_bias": {9: 100}}
    assert engine.generate(PROMPT, allowed_token_ids=[9], **options).tokens == [9]
    assert engine.generate(PROMPT, allowed_token_ids=[8, 9], **options).tokens == [8, 8, 8, 9]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"allowed_token_ids": [VOCAB]}, "allowed_token_ids"),
        ({"bad_sequences": ((3, VOCAB),)}, "bad_words"),
        ({"allowed_token_ids": [4, 5], "bad_sequences": ((4,), (5, 5))}, "bad_words"),
        ({"thought_budget": ThoughtBudget(0, (3,), VOCAB)}, "thinking_token_budget"),
    ],
)
def test_refusals(options, field, llama, start_engine):
    assert start_engine(llama).generate(PROMPT, **options).failure.field == field


def test_with_a_grammar(spelling_model, start_engine):  # noqa: F811
    engine, grammar = start_engine(spelling_model), "start: <[10-12]> <[20-21]> <[7,30]> <[40]> <[41]>"
    budget = ThoughtBudget(0, (0,), CLOSING, len(PROMPT))
    options = {"allowed_token_ids": [2, 11, 12, 20, 30, 40, 41], "bad_sequences": ((12,),), "thought_budget": budget}
    assert engine.generate(PROMPT, grammar=grammar, **options).tokens == [11, 20, CLOSING, 40, 41, 2]

    stuck = engine.submit(PROMPT, grammar=grammar, bad_sequences=((40, 41),), temperature=1)
    neighbour = engine.generate(PROMPT)
    assert "bad_words rules out" in stuck.failure.message
    assert neighbour.tokens == reference_tokens(spelling_model, PROMPT)
