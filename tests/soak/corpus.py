"""Conversations whose answers transformers has given, and gave by a clear margin."""

from typing import NamedTuple

import torch

from tests.support.models import VOCAB, reference_model

ANSWER_TOKENS = 10
MIN_MARGIN = 0.01
"""Between the two best logits. Float32 sums in another order differ by far less, so no right answer can flip."""
_DOCUMENT_TOKENS = (20, 64, 130, 250, 400, 600)
_CONVERSATIONS_PER_DOCUMENT = 4
_TURNS = 4


class Turn(NamedTuple):
    prompt: list
    answer: list


def make_corpus(model, rng):
    """Lists of turns. Several begin with one document, and each turn's prompt holds the turns before it."""
    documents = [_tokens(length, rng) for length in _DOCUMENT_TOKENS]
    return [_conversation(model, each, rng) for each in documents for _ in range(_CONVERSATIONS_PER_DOCUMENT)]


def _conversation(model, history, rng):
    turns = []
    while len(turns) < _TURNS:
        prompt = history + _tokens(rng.randrange(1, 50), rng)
        if answer := _clear_answer(model, prompt):
            turns.append(Turn(prompt, answer))
            history = prompt + answer
    return turns


def _clear_answer(model, prompt):
    ids = torch.tensor([prompt])
    output = reference_model(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.logits).topk(2).values.T
    return output.sequences[0, len(prompt) :].tolist() if (best - second).min() > MIN_MARGIN else None


def _tokens(count, rng):
    return [rng.randrange(3, VOCAB) for _ in range(count)]
