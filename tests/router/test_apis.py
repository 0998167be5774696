"""Responses and Messages through the router, onto real fronts whose engines say what they are told to."""

import threading
from contextlib import closing

import anthropic
import openai
import pytest
import uvicorn

from kvrelay.core.request import CachedTokens, Failure, Token
from kvrelay.server.app import create_app
from kvrelay.web.listener import Listener
from tests.router.mocks import Handler
from tests.support.apis import STRICT, ApiServer, named_events
from tests.support.servers import MODEL_NAME, QUESTION
from tests.support.templates import HERMES, save_tokenizer

BODIES = {"/v1/responses": {"input": QUESTION}, "/v1/messages": {"messages": QUESTION, "max_tokens": 9}}
KEY = {"x-api-key": "k"}


def listening(folder, name):
    server = ApiServer(folder)
    server.says(name)
    server.engine.stop_reason = None  # for /health
    with closing(Listener("127.0.0.1", 0)) as listener:
        app = create_app(server.frontend, MODEL_NAME, "k")
        web = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        (thread := threading.Thread(target=web.run, args=([listener.open()],), daemon=True)).start()
        server.url = listener.url
        yield server
        web.should_exit = True
        thread.join(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("hermes"), HERMES, "added")


@pytest.fixture(scope="module")
def a(folder):
    yield from listening(folder, "Ant")


@pytest.fixture(scope="module")
def b(folder):
    yield from listening(folder, "Bee")


def responses(router):
    return openai.OpenAI(base_url=f"{router.base_url}/v1", api_key="k", **STRICT).responses


def messages(router):
    return anthropic.Anthropic(base_url=str(router.base_url), api_key="k", **STRICT).messages


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_keeps_its_names_and_its_own_ending(route, a, path):
    router, body = route(a), BODIES[path] | {"stream": True}
    relayed, direct = (
        named_events(router.post(path, json=body, headers=KEY)),
        named_events(a.http.post(path, json=body)),
    )
    assert [each["type"] for each in relayed] == [each["type"] for each in direct]
    assert router.metric("requests_total", outcome="answered") == 1


def test_tokens_are_counted_and_refusals_keep_their_shape(route, a):
    router = route(a)
    first = responses(router).create(input="a")
    counted = responses(router).input_tokens.count(input="b", previous_response_id=first.id).input_tokens
    assert counted == responses(router).create(input="b", previous_response_id=first.id).usage.input_tokens
    assert messages(router).count_tokens(model=MODEL_NAME, messages=QUESTION).input_tokens > 9
    for fields, headers in (({"max_tokens": -1}, KEY), ({"model": "other"}, KEY), ({}, {})):
        relayed = router.post("/v1/messages", json=BODIES["/v1/messages"] | fields, headers=headers)
        direct = router.post(f"{a.url}/v1/messages", json=BODIES["/v1/messages"] | fields, headers=headers)
        assert (relayed.status_code, relayed.json()) == (direct.status_code, direct.json())
        assert relayed.json()["type"] == "error"


def test_a_chain_goes_on_at_any_server_and_through_a_new_router(route, a, b):
    client, salt = responses(route(a, b)), {"extra_body": {"cache_salt": "é\n"}}
    first = client.create(input="one", **salt)
    second = client.create(input="two", previous_response_id=first.id, **salt)
    client = responses(route(a, b))
    client.create(input=[{"id": first.output[0].id}, *QUESTION], previous_response_id=second.id, **salt)
    turns = zip(["user", "assistant"] * 3, ["one", "Ant", "two", "Bee\nAnt", QUESTION[0]["content"]], strict=False)
    assert a.last.prompt == a.by_transformers([{"role": role, "content": words} for role, words in turns])

    with pytest.raises(openai.BadRequestError, match="not found"):
        client.create(input="two", previous_response_id=second.id)
    with pytest.raises(openai.NotFoundError):
        client.retrieve(second.id)
    query = {"extra_query": salt["extra_body"]}
    assert client.retrieve(second.id, **query) == second
    assert len(list(client.input_items.list(second.id, limit=2, **query))) == 3
    client.delete(second.id, **query)
    with pytest.raises(openai.NotFoundError):
        client.retrieve(second.id, **query)


def test_a_chain_or_a_prompt_cache_key_stays_on_its_server(route, a, b):
    client = responses(route(a, b, policy="conversation"))
    chain = [client.create(input="a")]
    for _ in range(3):
        chain.append(client.create(input="a", previous_response_id=chain[-1].id))
    keyed = [client.create(input="a", prompt_cache_key="key") for _ in range(3)]
    assert [each.output_text for each in chain + keyed] == ["Ant"] * 4 + ["Bee"] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_hand_off_carries_the_history_and_reports_the_context_servers_hit(route, a, b, stream):
    router, long = route(b, context=[a]), " a" * 100
    first = responses(router).create(input=long)
    a.engine.cached = [CachedTokens(pool=64)] * 2
    response = responses(router).create(input="b", previous_response_id=first.id, stream=stream)
    response = list(response)[-1].response if stream else response
    assert (response.output_text, response.usage.input_tokens_details.cached_tokens) == ("Bee", 64)
    assert (a.last.hands_off, b.last.ticket, b.last.prompt) == (True, "the ticket", a.last.prompt)

    asked = {"model": MODEL_NAME, "messages": [{"role": "user", "content": long}], "max_tokens": 9}
    if stream:
        with messages(router).stream(**asked) as events:
            message = events.get_final_message()
    else:
        message = messages(router).create(**asked)
    assert (message.content[0].text, b.last.ticket) == ("Bee", "the ticket")
    assert (message.usage.cache_read_input_tokens, message.usage.input_tokens) == (64, len(b.last.prompt) - 64)
    assert router.metric("handoffs_total", outcome="completed") == 3


def begin_named(name):
    def behave(handler: Handler):
        handler.send_head(200, {"content-type": "text/event-stream"})
        handler.wfile.write(b'event: %b\ndata: {"type": "%b", "response": {"id": "r"}}\n\n' % (name, name))

    return behave


def test_a_stream_that_breaks_off_ends_as_its_api_has_it(route, mock):
    router = route(mock("a", begin_named(b"response.created")))
    _, error, failed = named_events(router.post("/v1/responses", json={}))
    assert (error["message"], error["sequence_number"]) == ("the server's stream broke off", 1)
    assert (failed["type"], failed["response"]["id"], failed["response"]["status"]) == (
        "response.failed",
        "r",
        "failed",
    )
    _, error = named_events(route(mock("b", begin_named(b"message_start"))).post("/v1/messages", json={}))
    assert (error["type"], error["error"]["type"]) == ("error", "api_error")


def test_an_engines_failure_reaches_the_sdks(route, a, monkeypatch):
    def fail_after(count):
        def submit(request, deliver):
            for _ in range(count):
                deliver(Token(request.id, 100, None, None))
            deliver(Failure(request.id, "overloaded", "no room"))

        monkeypatch.setattr(a.engine, "submit", submit)

    router, asked = route(a), {"model": MODEL_NAME, **BODIES["/v1/messages"]}
    fail_after(1)
    with pytest.raises(openai.APIError, match="no room"):
        list(responses(router).create(input="a", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="no room"):
        list(messages(router).create(**asked, stream=True))
    fail_after(0)
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as caught:
        messages(router).create(**asked)
    assert caught.value.status_code == 529


@pytest.mark.parametrize("api", ["chat", "messages", "responses", "chained responses"])
def test_conversations_with_no_name_stay_where_their_prompts_are(route, a, b, api):
    router = route(a, b, policy="cache-aware")
    histories, last_ids = {"x": [], "y": []}, {}

    def turn(name):
        (history := histories[name]).append({"role": "user", "content": f"{name} " * 200})
        if api == "chat":
            reply = router.post("/v1/chat/completions", json={"messages": history}, headers=KEY)
            text = reply.json()["choices"][0]["message"]["content"]
        elif api == "messages":
            text = messages(router).create(model=MODEL_NAME, messages=history, max_tokens=9).content[0].text
        else:
            chain = {"input": history[-1:], "previous_response_id": last_ids.get(name)}
            reply = responses(router).create(**{"input": history} if api == "responses" else chain)
            text, last_ids[name] = reply.output_text, reply.id
        history.append({"role": "assistant", "content": text})
        return text

    assert [turn(name) for name in "xyyyyxx"] == ["Ant", "Bee", "Bee", "Bee", "Bee", "Ant", "Ant"]
