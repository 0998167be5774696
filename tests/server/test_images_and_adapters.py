"""Images and adapters as users reach them: a real server and an `LLM` on one pool."""

import anthropic
import httpx
import openai
import pytest
from transformers import AutoModelForImageTextToText

from kvrelay import LLM, SamplingParams
from kvrelay.bench.cluster import Cluster
from kvrelay.core.request import CacheMiss
from kvrelay.errors import RequestError
from kvrelay.system.sizes import GIB
from tests.support.adapters import peft_model
from tests.support.engines import whole_blocks
from tests.support.images import (
    IMAGE_TOKEN,
    Unhashable,
    data_url,
    picture,
    reference_inputs,
    reference_processor,
    reference_reply,
)
from tests.support.servers import MODEL_NAME, cached, sdk, start_server, token_ids
from tests.support.settings import waiting_pool
from tests.support.waiting import eventually

BLOCK = 32
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
QUESTION = "What is in it? " * 10


@pytest.fixture(scope="module")
def both(vlm, vlm_adapter):
    with Cluster() as cluster:
        pool = cluster.start_pool("folder", GIB)
        server = start_server(cluster, vlm, "--lora", f"tuned={vlm_adapter}", **pool)
        with LLM(vlm, device="cpu", kv_cache_config={"max_tokens": 4096}, **waiting_pool(pool)) as llm:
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


def test_a_picture_is_the_same_prompt_in_every_api(vlm, both):
    (server, _), image = both, picture(seed=20)
    url, asked = data_url(image), {"model": MODEL_NAME, "temperature": 0}
    prompt = reference_inputs(vlm, [image, QUESTION])["input_ids"][0]
    chat = sdk(server).chat.completions.create(messages=messages(url_part(url), QUESTION), max_tokens=8, **asked)

    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    response = sdk(server).responses.create(input=messages(*parts), max_output_tokens=8, **asked)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model=MODEL_NAME,
        messages=messages({"type": "image", "source": source}, QUESTION),
        max_tokens=8,
        extra_body=asked,
    )

    assert response.output_text == message.content[0].text == chat.choices[0].message.content
    hits = response.usage.input_tokens_details.cached_tokens, message.usage.cache_read_input_tokens
    assert hits == (whole_blocks(prompt, BLOCK),) * 2


def test_a_requests_model_picks_the_adapter(vlm, vlm_adapter, both):
    (server, _), image = both, picture(seed=11)
    tuned = peft_model(vlm, vlm_adapter, AutoModelForImageTextToText)

    replies = [ask(server, url_part(data_url(image)), QUESTION, model=name) for name in (MODEL_NAME, "tuned")]

    assert [token_ids(reply) for reply in replies] == [
        reference_reply(vlm, [image, QUESTION], model=model) for model in (None, tuned)
    ]
    assert [cached(reply) for reply in replies] == [{}, {}]


def test_adapters_are_fixed_unless_the_operator_names_a_root(vlm_adapter, both):
    server, llm = both
    for action in ("load", "unload"):
        body = {"lora_name": "tuned", "lora_path": str(vlm_adapter)}
        reply = httpx.post(f"{server.url}/v1/{action}_lora_adapter", json=body, timeout=60)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "lora_loading_disabled")
    with pytest.raises(RequestError, match="--lora-root"):
        llm.load_adapter("tuned", vlm_adapter)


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


@pytest.mark.parametrize("texts", [["What does <image> mean?"], ["What does <ima", "ge> mean?"]])
def test_the_image_token_in_a_users_text_is_text(vlm, both, texts):
    image = picture(seed=13)
    prompt = both[1].chat(messages({"type": "image", "image": image}, *texts), GREEDY).prompt_token_ids
    assert prompt.count(IMAGE_TOKEN) == reference_inputs(vlm, [image])["input_ids"][0].tolist().count(IMAGE_TOKEN)
    assert "What does <image> mean?" in reference_processor(vlm).tokenizer.decode(prompt)


def test_a_prompt_is_measured_before_its_images_are_decoded(both):
    half = data_url(picture(50, 50))[:400]
    with pytest.raises(openai.BadRequestError, match="tokens of text and images"):
        ask(both[0], *[url_part(half)] * 30)


def test_bad_images_are_400s_that_say_why(both):
    server, _ = both
    for part, words in [
        (url_part("data:image/png;base64,AAAA"), "image 1: its file is none of"),
        (url_part(f"{server.url}/health"), "allowed_media_hosts"),
        (url_part(data_url(picture(70_000, 1))), "a side may have"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            ask(server, part)


def test_a_miss_at_another_picture_is_explained(both):
    parts = [{"type": "image", "image": picture(seed=seed)} for seed in (40, 41)]
    _, second = (both[1].chat(messages(QUESTION, part), GREEDY, cache_salt="why", explain_cache=True) for part in parts)
    start = second.prompt_token_ids.index(IMAGE_TOKEN) - 2  # two markers open an image
    assert second.cache_miss == CacheMiss("image_changed", start)


def test_truncation_keeps_or_drops_a_picture_whole(vlm, both):
    def reply(seed, limit):
        turn = messages(QUESTION, {"type": "image", "image": picture(seed=seed)}, QUESTION)
        return both[1].chat(turn, GREEDY, truncate_prompt_tokens=limit)

    inputs = reference_inputs(vlm, [QUESTION, picture(seed=42), QUESTION])
    prompt = inputs["input_ids"][0].tolist()
    cut = {**inputs, "input_ids": inputs["input_ids"][:, 9:], "attention_mask": inputs["attention_mask"][:, 9:]}
    model = AutoModelForImageTextToText.from_pretrained(vlm)
    expected = model.generate(**cut, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, -8:].tolist()
    assert reply(42, len(prompt) - 9).token_ids == expected != reply(43, len(prompt) - 9).token_ids
    assert reply(42, 9).token_ids == reply(43, 9).token_ids
    with pytest.raises(RequestError, match="through an image"):
        reply(42, len(prompt) - prompt.index(IMAGE_TOKEN) - 1)
