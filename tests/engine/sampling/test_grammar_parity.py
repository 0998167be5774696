"""A grammar gives the reply that transformers gives under the same bans: cold, cached, with drafts and on two ranks."""

from array import array
from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import Chunk, Draw
from kvrelay.engine.sampling.grammars import Compiler
from kvrelay.engine.sampling.masks import allows
from kvrelay.engine.sampling.matchers import Matchers
from tests.engine.test_engine_on_gpu import ON_GPU
from tests.support.drafts import KNOWN_PROMPTS, eagle3, save_eagle3_head
from tests.support.engines import whole_blocks
from tests.support.models import VOCAB, reference_model, reference_tokens, save_tiny_model

PROMPTS = KNOWN_PROMPTS[3:5]
LENGTH = 18
ANY, FEW = range(3, VOCAB), range(3, 40)
PERIOD = [ANY] * 8 + [FEW]
"""Free for long enough that drafts are accepted, and then so narrow that they are barred."""
GRAMMAR = f"start: ({' '.join(f'<[{each[0]}-{each[-1]}]>' for each in PERIOD)})+"


@pytest.fixture(scope="module")
def spelling_model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("spelling"))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ["<pad>", "<s>", "</s>", *letters, *map("".join, product(letters, repeat=2))][:VOCAB]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reference(model, prompt):
    def allowed(_, tokens):
        return list(PERIOD[(len(tokens) - len(prompt)) % len(PERIOD)])

    ids = torch.tensor([prompt])
    options = {"max_new_tokens": LENGTH, "do_sample": False, "prefix_allowed_tokens_fn": allowed}
    tokens = reference_model(model).generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
    assert tokens.tolist() != reference_tokens(model, prompt, LENGTH)
    return tokens.tolist()


def check(engine, model):
    cold, warm = (engine.generate_all(PROMPTS, max_tokens=LENGTH, grammar=GRAMMAR) for _ in range(2))
    for prompt, first, second in zip(PROMPTS, cold, warm, strict=True):
        assert first.tokens == second.tokens == reference(model, prompt), first.failure
        assert first.cached.total == 0
        assert second.cached.total >= whole_blocks(prompt[:-1]) > 0  # a draft's KV depends on the next token


def test_steps_overlap(spelling_model, start_engine):
    engine, chunks = start_engine(spelling_model, overlap=True), []
    launch = engine.engine._executor.launch
    engine.engine._executor.launch = lambda plan: chunks.extend(plan.chunks) or launch(plan)
    check(engine, spelling_model)
    assert sum(chunk.fed_by is not None for chunk in chunks) == 2 * len(PROMPTS) * (LENGTH - 1)


@pytest.mark.gpu
def test_on_a_gpu(spelling_model, start_engine):
    check(start_engine(spelling_model, **ON_GPU), spelling_model)


@pytest.mark.parametrize("size", [VOCAB, 100], ids=["as many logits as tokens", "fewer"])
def test_a_token_from_a_step_that_was_thrown_away_is_forgotten(size, spelling_model):
    matchers = Matchers(Compiler(spelling_model, size, frozenset([2])), 1, pins_memory=False)
    params, history = SamplingParams(grammar="start: <[10]> <[20]> <[21]> | <[11]> <[30]> <[31]>"), array("i", [5])

    def allowed(*in_flight):
        draw = Draw(params, 0, len(history) + len(in_flight) - 1, history=history)
        chunk = Chunk(0, draw.generated, array("i", [0]), (), (draw,), 0 if in_flight else None)
        mask = matchers.masks([chunk], lambda: in_flight, {}).bits[0].numpy()
        return [token for token in range(size) if allows(mask, token)]

    assert [allowed(), allowed(10), allowed(), allowed(10)] == [[10, 11], [20], [10, 11], [20]]
    history.append(11)
    assert [allowed(), allowed(30)] == [[30], [31]]


def test_with_drafts(spelling_model, start_engine, tmp_path):
    head = save_eagle3_head(tmp_path, spelling_model, PROMPTS)
    engine = start_engine(spelling_model, speculative_config=eagle3(head), overlap=True)
    check(engine, spelling_model)
    assert 0 < engine.metric("draft_tokens_accepted_total") < engine.metric("draft_tokens_proposed_total")


@pytest.mark.parametrize("has_owners", [False, True])
def test_on_two_ranks(spelling_model, start_engine, has_owners):
    check(start_engine(spelling_model, tensor_parallel_size=2, enable_attention_dp=has_owners), spelling_model)
