"""Phi's LongRoPE, whose factors transformers switches when a sequence outgrows the original context."""

from functools import partial

import pytest

from kvrelay.core.request import CachedTokens
from tests.support.models import edited_copy, random_prompt, reference_model, reference_tokens, save_tiny_model
from tests.support.parity import check_preempted, check_shared, uncached_tokens

SWITCH, LONGEST = 64, 512
SHORT, LONG = [1.0, 1.1, 1.2, 1.5, 1.8, 2.0], [1.5, 2.0, 4.0, 8.0, 12.0, 16.0]


def as_published(source, folder, short=SHORT):
    """The keys are laid out as Phi-4-mini's are."""
    scaling = {"type": "longrope", "short_factor": short, "long_factor": LONG}
    keys = {"original_max_position_embeddings": SWITCH, "partial_rotary_factor": 0.75, "rope_theta": 10000.0}
    return edited_copy(source, folder, rope_parameters=None, rope_scaling=scaling, **keys)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    plain = save_tiny_model(tmp_path_factory.mktemp("plain"), "phi3", max_position_embeddings=LONGEST)
    return as_published(plain, tmp_path_factory.mktemp("phi"))


@pytest.fixture(scope="module")
def always_long(phi, tmp_path_factory):
    return as_published(phi, tmp_path_factory.mktemp("long"), short=LONG)


def test_by_default_the_context_ends_at_the_switch(phi, start_engine, tmp_path):
    a, b = (start_engine(phi, pool=tmp_path) for _ in range(2))
    assert a.ready.max_seq_len == SWITCH
    check_shared(a, b, [random_prompt(SWITCH - 12)], partial(reference_tokens, phi))
    check_preempted(start_engine, phi, partial(reference_tokens, phi))


@pytest.mark.parametrize("ranks", [1, 2])
def test_past_the_switch_it_equals_transformers_however_the_prompt_is_chunked(ranks, phi, start_engine, tmp_path):
    a = start_engine(phi, pool=tmp_path, max_seq_len=LONGEST, max_num_tokens=37, tensor_parallel_size=ranks)
    b = start_engine(phi, pool=tmp_path, max_seq_len=256)
    check_shared(a, b, [random_prompt(SWITCH + 1), random_prompt(200, seed=1)], partial(reference_tokens, phi))


def test_a_long_context_gives_short_requests_the_long_factors(phi, always_long, start_engine, tmp_path):
    a, b = (start_engine(phi, pool=tmp_path, max_seq_len=SWITCH + 32) for _ in range(2))
    short, crossing = random_prompt(20), random_prompt(SWITCH - 5, seed=1)
    assert reference_tokens(always_long, short, 12) != reference_tokens(phi, short, 12)
    # Without its cache, which some releases of transformers lose at the switch.
    check_shared(a, b, [short, crossing], partial(uncached_tokens, reference_model(always_long)))
    check_preempted(start_engine, phi, partial(reference_tokens, always_long), max_seq_len=SWITCH + 1)


def test_servers_on_either_side_of_the_switch_share_no_page(phi, start_engine, tmp_path):
    prompt = random_prompt(100)
    start_engine(phi, pool=tmp_path, max_seq_len=SWITCH).generate(prompt[:50])
    answer = start_engine(phi, pool=tmp_path, max_seq_len=LONGEST).generate(prompt)
    assert (answer.tokens, answer.cached) == (reference_tokens(phi, prompt), CachedTokens())


@pytest.mark.gpu
def test_it_equals_transformers_in_cuda_graphs(phi, start_engine):
    engine = start_engine(phi, max_seq_len=LONGEST, device="cuda", max_batch_size=4, max_num_tokens=64)
    assert engine.generate(random_prompt(100)).tokens == reference_tokens(phi, random_prompt(100))
