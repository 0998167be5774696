"""KV that is not finite is never reused, and costs only the request that overflowed."""

from hashlib import sha256

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from kvrelay.core.request import CachedTokens
from kvrelay.kernels.checksum import bindings, weighted_sums
from tests.pool.test_other_connectors import connector
from tests.support.drafts import eagle3, save_eagle3_head
from tests.support.engines import BLOCK
from tests.support.models import random_prompt, reference_tokens
from tests.support.overflow import HOT, clean_prompt, save_overflowing_model
from tests.support.pages import stored_page, stored_pages

HEAD, OTHER = clean_prompt(2 * BLOCK), clean_prompt(40, seed=1)
NAN, INFINITY = "nan", "inf"


def overflowed_at(answer, position):
    failure = answer.failure
    return failure and failure.kind == "invalid" and f"overflowed float16 at token {position} " in failure.message


@pytest.fixture
def hot(llama, tmp_path):
    return save_overflowing_model(tmp_path / "model", llama)


@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
def test_a_token_that_overflows_spoils_no_earlier_block_and_no_neighbour(
    part, any_kernels, llama, start_engine, tmp_path
):
    model = save_overflowing_model(tmp_path / "model", llama, part)
    a, b = (start_engine(model, pool=tmp_path / "pool", **any_kernels) for _ in range(2))

    prompts = [OTHER, [*HEAD, HOT], OTHER[::-1]]
    before, overflowing, after = a.generate_all(prompts, max_tokens=6)
    local, remote = (engine.generate([*HEAD, 9], max_tokens=6) for engine in (a, b))

    assert (local.tokens, remote.tokens) == (reference_tokens(model, [*HEAD, 9], 6),) * 2
    assert remote.cached == CachedTokens(pool=2 * BLOCK)
    assert overflowed_at(overflowing, 2 * BLOCK) and not overflowing.tokens
    assert [before.tokens, after.tokens] == [reference_tokens(model, each, 6) for each in (OTHER, OTHER[::-1])]
    # With no lookups to wait for, the three are sure to share their first step.
    together = start_engine(model, **any_kernels).generate_all(prompts, max_tokens=6)
    assert [answer.tokens for answer in together] == [before.tokens, [], after.tokens]
    stored = [np.frombuffer(page.read_bytes(), np.float16) for page in stored_pages(tmp_path / "pool").values()]
    assert stored and all(np.isfinite(page[:-8]).all() for page in stored)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_overflow_in_a_reply_or_an_early_chunk_ends_that_request(overlap, any_kernels, hot, start_engine):
    engine = start_engine(hot, overlap=overlap, **any_kernels | {"max_num_tokens": 2 * BLOCK})
    beside = engine.submit(OTHER, max_tokens=12)
    in_reply = engine.submit(HEAD, logit_bias={HOT: 100})
    in_prompt = engine.generate([*HEAD, 5, HOT, *clean_prompt(100)])

    assert in_reply.tokens == [HOT] and overflowed_at(in_reply, 2 * BLOCK)
    assert not in_prompt.tokens and overflowed_at(in_prompt, 2 * BLOCK + 1)
    assert beside.tokens == reference_tokens(hot, OTHER, 12)
    assert engine.generate([*HEAD, 9]).cached == CachedTokens(device=2 * BLOCK)
    assert engine.metric("pages_in_use") == 0


@pytest.mark.parametrize("options", [{}, {"prompt_logprobs": 0}])
def test_logits_that_overflow_are_an_error_and_not_token_0(options, hot, start_engine):
    tensors = load_file(hot / "model.safetensors")
    tensors["model.norm.weight"][:] = 60000
    save_file(tensors, hot / "model.safetensors", metadata={"format": "pt"})

    answer = start_engine(hot).generate(HEAD, **options)

    assert not answer.tokens and overflowed_at(answer, 0 if options else 2 * BLOCK - 1)


def test_an_overflow_on_one_rank_alone_is_seen(hot, start_engine):
    engine = start_engine(hot, tensor_parallel_size=2)
    overflowing, beside = engine.generate_all([[*HEAD, HOT, 9], OTHER], max_tokens=6)
    assert overflowed_at(overflowing, 2 * BLOCK)
    assert beside.tokens == reference_tokens(hot, OTHER, 6)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ends_the_reply", [False, True])
def test_a_draft_that_overflows_changes_no_reply(
    ends_the_reply, overlap, any_kernels, llama, hot, start_engine, tmp_path
):
    head = save_eagle3_head(tmp_path / "head", llama, [HEAD], epochs=1)
    engine = start_engine(hot, speculative_config=eagle3(head), overlap=overlap, **any_kernels)
    model = engine.engine._executor.model
    pick = model.pick_drafts
    model.pick_drafts = lambda hidden: pick(hidden).fill_(HOT)

    if ends_the_reply:
        answer = engine.generate(HEAD, min_tokens=2, logit_bias={HOT: 100}, stop_token_ids=[HOT])
        assert (answer.tokens, answer.finish_reason) == ([*reference_tokens(hot, HEAD, 2), HOT], "stop")
    else:
        assert engine.generate(HEAD).tokens == reference_tokens(hot, HEAD)
    assert engine.metric("draft_tokens_proposed_total") > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_an_accepted_draft_that_overflows_fails_its_request(overlap, llama, hot, start_engine, tmp_path):
    head = save_eagle3_head(tmp_path / "head", llama, [HEAD], epochs=1)
    engine = start_engine(hot, speculative_config=eagle3(head), overlap=overlap)
    model = engine.engine._executor.model
    pick = model.pick_drafts
    model.pick_drafts = lambda hidden: pick(hidden).fill_(HOT)
    first = reference_tokens(hot, HEAD, 1)
    dictated = iter([first[0]])
    sample = engine.engine._executor._sampler.sample
    engine.engine._executor._sampler.sample = lambda *step: sample(*step).fill_(next(dictated, HOT))

    answer = engine.generate(HEAD, max_tokens=30)

    assert answer.tokens == [*first, HOT]
    assert f"at token {len(HEAD) + 1} " in answer.failure.message
    assert engine.metric("pages_in_use") == 0


def spoil(path, value, dtype, heads=2):
    """As version 0.1.0 could have stored it: the checksums hold."""
    page = np.frombuffer(path.read_bytes(), np.uint8).copy()
    kv, checksums = page[: -8 * heads], page[-8 * heads :].view(np.uint64)
    if dtype == "bfloat16":
        kv.view(np.uint16)[-3] = np.float32(value).view(np.uint32) >> 16
    else:
        kv.view(dtype)[-3] = float(value)
    seed = int.from_bytes(sha256(path.name.encode()).digest()[:8], "little")
    checksums[:] = weighted_sums(kv, heads) + bindings([seed], heads)[0]
    path.write_bytes(page.tobytes())


@pytest.mark.parametrize(("dtype", "value"), [("float16", NAN), ("bfloat16", INFINITY), ("float32", INFINITY)])
def test_a_stored_page_that_is_not_finite_is_rejected_and_healed(
    dtype, value, any_kernels, llama, start_engine, tmp_path
):
    prompt = random_prompt(3 * BLOCK + 1)
    a, b, c = (start_engine(llama, pool=tmp_path, dtype=dtype, enforce_eager=True, **any_kernels) for _ in range(3))
    cold = a.generate(prompt, max_tokens=3)
    spoil(stored_page(tmp_path, a, prompt, block=2), value, dtype)

    rejecting, healed = b.generate(prompt, max_tokens=3), c.generate(prompt, max_tokens=3)

    assert (rejecting.tokens, rejecting.cached) == (cold.tokens, CachedTokens(pool=2 * BLOCK))
    assert b.metric("pool_pages_rejected_total") == 1
    assert (healed.tokens, healed.cached) == (cold.tokens, CachedTokens(pool=3 * BLOCK))


def test_a_page_that_another_connector_loads_is_checked_too(any_kernels, llama, start_engine, tmp_path):
    prompt, settings = random_prompt(BLOCK + 1), connector(tmp_path, module="examples.file_connector")
    start_engine(llama, **settings).generate(prompt, max_tokens=1)
    reader = start_engine(llama, enforce_eager=True, **settings, **any_kernels)
    assert reader.generate(prompt).cached == CachedTokens(pool=BLOCK)

    reader.engine.reset_cache()
    [page] = tmp_path.iterdir()
    spoil(page, NAN, "float32")
    answer = reader.generate(prompt)

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens())
