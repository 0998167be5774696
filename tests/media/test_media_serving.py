"""Images and adapters as users reach them: a real server and an `LLM` on one pool."""

import openai
import pytest
from transformers import AutoModelForImageTextToText

from kvrelay import LLM, SamplingParams
from kvrelay.bench.cluster import Cluster
from kvrelay.config.sizes import GIB
from tests.support.adapters import peft_model
from tests.support.engines import whole_blocks
from tests.support.images import Unhashable, data_url, picture, reference_inputs, reference_reply
from tests.support.servers import MODEL_NAME, cached, eventually, sdk, start_server, token_ids

BLOCK = 32
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
QUESTION = "What is in it? " * 10


@pytest.fixture(scope="module")
def both(vlm, vlm_adapter):
    with Cluster() as cluster:
        pool = cluster.start_pool("folder", GIB)
        server = start_server(cluster, vlm, "--lora", f"tuned={vlm_adapter}", **pool)
        with LLM(vlm, device="cpu", kv_cache_config={"max_tokens": 4096}, **pool) as llm:
            yield server.wait_ready(), llm


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def messages(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def ask(server, *parts, model=MODEL_NAME):
    fields = {"ignore_eos": True, "return_token_ids": True}
    return sdk(server).chat.completions.create(
        model=model, messages=messages(*parts), max_tokens=8, temperature=0, extra_body=fields
    )


def test_a_picture_from_python_is_a_pool_hit_for_its_data_url(vlm, both):
    (server, llm), image = both, picture(seed=10)
    turn = ["Look: ", image, QUESTION, "Be brief."]
    prompt = reference_inputs(vlm, turn)["input_ids"][0]

    cold = llm.chat(messages(turn[0], {"type": "image", "image": image}, *turn[2:]), GREEDY)
    eventually(lambda: llm.metrics()["pool_saves_pending"] == 0)
    hit = ask(server, turn[0], url_part(data_url(image)), *turn[2:])

    assert list(cold.token_ids) == token_ids(hit) == reference_reply(vlm, turn)
    assert hit.usage.prompt_tokens == len(prompt)
    assert (cold.cached_tokens, cached(hit)) == (0, {"pool": whole_blocks(prompt, BLOCK)})


def test_a_requests_model_picks_the_adapter(vlm, vlm_adapter, both):
    (server, _), image = both, picture(seed=11)
    tuned = peft_model(vlm, vlm_adapter, AutoModelForImageTextToText)

    replies = [ask(server, url_part(data_url(image)), QUESTION, model=name) for name in (MODEL_NAME, "tuned")]

    assert [token_ids(reply) for reply in replies] == [
        reference_reply(vlm, [image, QUESTION], model=model) for model in (None, tuned)
    ]
    assert [cached(reply) for reply in replies] == [{}, {}]


def test_an_unhashable_image_is_served_from_python_and_never_reused(vlm, both):
    (_, llm), image = both, picture(seed=12)

    results = [llm.chat(messages({"type": "image", "image": Unhashable(image)}, QUESTION), GREEDY) for _ in range(2)]

    assert [list(result.token_ids) for result in results] == [reference_reply(vlm, [image, QUESTION])] * 2
    assert [result.cached_tokens for result in results] == [0, 0]


def test_a_chat_with_no_image_equals_transformers(vlm, both):
    reply = sdk(both[0]).chat.completions.create(
        model=MODEL_NAME,
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=8,
        temperature=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    assert token_ids(reply) == reference_reply(vlm, ["Hello"])


def test_bad_images_are_400s_that_say_why(both):
    server, _ = both
    for part, words in [
        (url_part("data:image/png;base64,AAAA"), "image 1: its file is none of"),
        (url_part(f"{server.url}/health"), "allowed_media_hosts"),
        ("What does <image> mean?", "may not hold <image>"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            ask(server, part)
