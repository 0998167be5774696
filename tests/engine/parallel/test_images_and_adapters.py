"""Images and adapters together, on several ranks and across a hand-off."""

from typing import NamedTuple

import pytest
from transformers import AutoModelForImageTextToText

from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from tests.support.adapters import peft_model
from tests.support.engines import whole_blocks
from tests.support.images import images_in, picture, reference_reply, template_ids

QUESTION = " What is in it?" * 8
ENCODED = "images_encoded_total"


class Job(NamedTuple):
    prompt: list
    options: dict
    expected: list


@pytest.fixture(scope="module")
def job(vlm, vlm_adapter, prompter):
    models = {None: None, "x": peft_model(vlm, vlm_adapter, AutoModelForImageTextToText)}

    def make(adapter, *turn):
        prompt, images = prompter.expand(template_ids(turn), images_in(turn))
        return Job(prompt, {"adapter": adapter, "images": images}, reference_reply(vlm, turn, model=models[adapter]))

    return make


def check_together(engine, jobs):
    """Gives what was cached."""
    answers = [engine.submit(each.prompt, **each.options) for each in jobs]
    engine.finish(*answers)
    engine.drain()
    assert [answer.tokens for answer in answers] == [each.expected for each in jobs]
    return [answer.cached for answer in answers]


@pytest.mark.parametrize("attention_dp", [False, True])
def test_two_ranks_equal_peft_and_one_rank_hits_their_pages(
    attention_dp, job, vlm, vlm_adapter, start_engine, tmp_path
):
    jobs = [job("x", picture(), QUESTION), job(None, picture(), QUESTION), job("x", QUESTION)]
    assert jobs[0].expected != jobs[1].expected
    settings = {"pool": tmp_path, "lora_adapters": {"x": vlm_adapter}}
    two = start_engine(vlm, tensor_parallel_size=2, enable_attention_dp=attention_dp, max_num_tokens=50, **settings)

    assert check_together(two, jobs) == [CachedTokens()] * 3
    assert two.metric(ENCODED) == 2
    check_together(two, [job("x", picture(seed=5))])  # alone, so that one owner has nothing of its own to do

    hits = check_together(start_engine(vlm, **settings), jobs)
    assert hits == [CachedTokens(pool=whole_blocks(each.prompt)) for each in jobs]


@pytest.mark.mooncake
def test_a_hand_off_carries_an_images_kv_and_only_for_that_image_and_adapter(
    job, vlm, vlm_adapter, start_engine, monkeypatch
):
    monkeypatch.setenv(SECRET_VARIABLE, "0123456789abcdef")
    settings = {"cache_transceiver_config": {}, "lora_adapters": {"x": vlm_adapter}}
    context, generation = (start_engine(vlm, cache={"enable_block_reuse": False}, **settings) for _ in range(2))

    cat = job("x", picture(seed=1), QUESTION)

    def hand_off(asked):
        """With the ticket of `cat`. Gives the runs of the generation server's encoder."""
        first, before = context.submit(cat.prompt, hands_off=True, **cat.options), generation.metric(ENCODED)
        context.finish(first)
        assert generation.generate(asked.prompt, ticket=first.ticket, **asked.options).tokens == asked.expected
        return generation.metric(ENCODED) - before

    assert hand_off(cat) == 0
    assert generation.metric("prompt_tokens_computed_total") == len(cat.prompt) - whole_blocks(cat.prompt)
    assert hand_off(job("x", picture(seed=2), QUESTION)) == 1
    assert hand_off(job(None, picture(seed=1), QUESTION)) == 1
