"""Judges an engine's answer by the references."""

from functools import cache

from tests.support.models import reference_tokens


def greedy(model, prompt, count):
    return list(_greedy(model, tuple(prompt), count))


@cache
def _greedy(model, prompt, count):
    return reference_tokens(model, list(prompt), count)


def accepted(drafts, tokens):
    """How many of the drafts came true, given the tokens that followed."""
    return next((index for index, (a, b) in enumerate(zip(drafts, tokens, strict=False)) if a != b), len(drafts))


def assert_right(pair, prompt, answer, draft_len=3):
    """The tokens are transformers', and each step drafted what the reference drafts from that point."""
    assert answer.tokens == greedy(pair.model, prompt, len(answer.tokens))
    assert_drafts_are_right(pair, prompt, answer, draft_len)


def assert_drafts_are_right(pair, prompt, answer, draft_len=3):
    known, expected = 1, []
    while known < len(answer.tokens):
        expected.append(pair.reference.drafts(prompt + answer.tokens[:known], draft_len))
        known += accepted(expected[-1], answer.tokens[known:]) + 1
    assert answer.drafts[: len(expected)] == expected


def assert_drafts_are_right_under_pressure(pair, prompt, answer):
    """A step may then draft fewer tokens, or check fewer. Each must still draft rightly from where it could be."""
    places = {1}
    for drafts in answer.drafts[:-1]:
        places = {
            known for known in places if pair.reference.drafts(prompt + answer.tokens[:known], len(drafts)) == drafts
        }
        assert places
        places = {known + 1 + taken for known in places for taken in range(accepted(drafts, answer.tokens[known:]) + 1)}


def counts(engine):
    return engine.metric("draft_tokens_accepted_total"), engine.metric("draft_tokens_proposed_total")
