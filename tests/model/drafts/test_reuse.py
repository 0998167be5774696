"""A hit restores the head's KV with the target's. Equal text cannot show that, so these compare the drafts."""

import pytest
import torch

from kvrelay.core.request import CachedTokens
from tests.model.drafts.checks import assert_right, counts, greedy
from tests.support.drafts import KNOWN_PROMPTS, eagle3
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import edited_copy, random_prompt

pytestmark = pytest.mark.slow

LONG = KNOWN_PROMPTS[-1]


@pytest.fixture
def start(start_engine, tmp_path):
    def start(pair, **settings):
        return start_engine(pair.model, **{"speculative_config": pair.config, "pool": tmp_path / "pool", **settings})

    return start


@pytest.mark.parametrize(
    ("pair", "pool"),
    [pytest.param("llama", "mooncake", marks=pytest.mark.mooncake), ("gemma3_text", "folder"), ("glm4_moe", "folder")],
    indirect=True,
)
def test_a_pool_hit_drafts_and_accepts_as_the_cold_run_did(pair, pool, start):
    a, b = start(pair, **pool), start(pair, **pool)
    cold, hit = a.generate(LONG, max_tokens=24), b.generate(LONG, max_tokens=24)

    assert (cold.cached, hit.cached) == (CachedTokens(), CachedTokens(pool=whole_blocks(LONG)))
    assert (hit.tokens, hit.drafts) == (cold.tokens, cold.drafts)
    assert counts(b) == counts(a)
    assert counts(b)[0] >= 6


@pytest.mark.parametrize(
    ("pair", "budget"), [("llama", BLOCK), ("gemma3_text", BLOCK - 1), ("glm4_moe", BLOCK + 1)], indirect=["pair"]
)
def test_hits_draft_rightly_wherever_chunks_and_prompts_end(budget, pair, start):
    prompts = [random_prompt(length, seed=length) for length in (1, 15, 16, 17, 32, 33, 65)]
    a, b = start(pair, max_num_tokens=budget), start(pair)
    for prompt in prompts:
        cold, local, remote = (engine.generate(prompt, max_tokens=3) for engine in (a, a, b))

        size = whole_blocks(prompt)
        assert (local.cached, remote.cached) == (CachedTokens(device=size), CachedTokens(pool=size))
        assert local.drafts == remote.drafts == cold.drafts
        assert_right(pair, prompt, remote)


@pytest.mark.parametrize("source", ["device", "pool"])
@pytest.mark.parametrize(
    ("shared", "reused"), [(2 * BLOCK, BLOCK), (2 * BLOCK + 1, 2 * BLOCK), (2 * BLOCK + 9, 2 * BLOCK)]
)
def test_a_block_is_shared_only_with_the_token_after_it(shared, reused, source, dense, start):
    other, a = LONG[:shared] + random_prompt(3, seed=1), start(dense)
    a.generate(LONG, max_tokens=1)
    answer = (a if source == "device" else start(dense)).generate(other, max_tokens=4)

    assert answer.cached == CachedTokens(**{source: reused})
    assert_right(dense, other, answer)


def test_a_prompts_last_block_is_keyed_by_the_token_that_was_sampled(dense, start):
    prompt = random_prompt(2 * BLOCK)
    reply = start(dense).generate(prompt, max_tokens=2).tokens
    same, other = ([*prompt, token, 9] for token in (reply[0], reply[0] ^ 1))

    for follow_up, reused in ((other, BLOCK), (same, 2 * BLOCK)):
        answer = start(dense).generate(follow_up, max_tokens=4)
        assert answer.cached == CachedTokens(pool=reused)
        assert_right(dense, follow_up, answer)


def test_hits_with_and_without_speculation_differ_by_a_block_at_most(dense, start):
    on, off = (start(dense, speculative_config=config) for config in (dense.config, None))
    prompts = [LONG[:shared] + random_prompt(5, seed=shared) for shared in (130, 64, 63, 49, 48, 16, 7)]
    gaps = {off.generate(prompt).cached.total - on.generate(prompt).cached.total for prompt in prompts}

    assert (min(gaps), max(gaps)) == (0, BLOCK)


def test_only_servers_with_the_same_head_hit_each_other(dense, start, tmp_path):
    others = [
        None,
        eagle3(edited_copy(dense.head, tmp_path / "weights", {"midlayer.hidden_norm.weight": torch.ones(64)})),
        eagle3(edited_copy(dense.head, tmp_path / "rope", rope_theta=500.0)),
        eagle3(edited_copy(dense.head, tmp_path / "taps", eagle_aux_hidden_state_layer_ids=[1, 1, 0])),
    ]
    for config in (dense.config, *others):
        assert start(dense, speculative_config=config).generate(LONG).cached == CachedTokens()

    moved = eagle3(edited_copy(dense.head, tmp_path / "copy"), max_draft_len=5)
    assert start(dense, speculative_config=moved).generate(LONG).cached == CachedTokens(pool=whole_blocks(LONG))


def test_a_model_with_its_mtp_layer_and_without_never_hit_each_other(mtp, start):
    for config in (None, mtp.config):
        assert start(mtp, speculative_config=config).generate(LONG).cached == CachedTokens()


@pytest.mark.parametrize("overlap", [False, True])
def test_rejected_drafts_are_never_published(overlap, pair, start):
    """A fresh server replays each reply as a prompt. It must load what a cold prefill of it computes."""
    prompts, a = KNOWN_PROMPTS[:4], start(pair, cache={"max_tokens": 176}, overlap=overlap)
    replies = a.generate_all(prompts, max_tokens=40)
    assert 0 < counts(a)[0] < counts(a)[1]
    assert a.metric("preemptions_total") > 0

    for prompt, reply in zip(prompts, replies, strict=True):
        replay, b, cold = prompt + reply.tokens, start(pair), start(pair, pool=None)
        assert b.generate(replay, max_tokens=1).cached == CachedTokens(pool=whole_blocks(replay))
        cold.generate(replay, max_tokens=1)
        assert_same_kv(b, cold)
        assert_right(pair, replay, b.generate(replay, max_tokens=3))


def assert_same_kv(engine, reference):
    """Each page that `engine` has used is one of the reference's. It shows even one wrong slot, as drafts may not."""
    pages, expected = (used_pages(one) for one in (engine, reference))
    assert len(pages) > 0
    assert torch.cdist(pages, expected, p=torch.inf).amin(1).max() < 1e-2


def used_pages(engine):
    pages = engine.pages[:-1, : engine.engine._executor.memory.spec.kv_bytes].view(torch.float32)
    return pages[~pages.isnan().all(1)].nan_to_num()


@pytest.mark.parametrize("policy", ["all_reusable", "per_request", "per_conversation"])
def test_a_windowed_hit_is_only_a_block_shorter_with_a_head(policy, pairs, start_engine):
    pair, first = pairs("gemma3_text"), random_prompt(20 * BLOCK + 3)
    second = first[: 20 * BLOCK] + random_prompt(9, seed=5)
    engine = start_engine(pair.model, speculative_config=pair.config, cache={"block_reuse_config": {"policy": policy}})
    engine.generate(first)

    answer = engine.generate(second)

    assert answer.cached == CachedTokens(device=19 * BLOCK)
    assert answer.tokens == greedy(pair.model, second, 8)
    assert answer.drafts[0] == pair.reference.drafts([*second, answer.tokens[0]], 3)
