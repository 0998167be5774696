"""The router in front of mock context and generation servers."""

import pytest

from tests.router.mocks import Handler, documents, read_until, refusing
from tests.support.waiting import eventually

PARAMS = "disaggregated_params"


@pytest.mark.parametrize("stream", [False, True])
def test_the_ticket_is_carried_over_and_the_hits_are_the_context_servers(route, mock, stream):
    router = route(generation := mock("g"), context=[context := mock("c")])
    body = {"prompt": [[1, 2]], "stream": stream, "new": 1}
    reply = documents(router.complete(**body, stream_options={"include_usage": True}))
    assert reply[0]["choices"] == [{"text": "g"}]
    assert reply[-1]["usage"] == {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 64}}
    assert context.bodies == [body | {"stream": False, PARAMS: {"request_type": "context_only"}}]
    assert generation.bodies == [body | {"stream_options": {"include_usage": True}, PARAMS: context.ticket}]
    assert (router.metric("handoffs_total", outcome="completed"), router.metric("handoffs_total")) == (1, 1)


def test_each_step_is_retried_by_itself(route, mock):
    generation, context = [mock("g", Handler.drop), mock("h")], [mock("c", refusing(503)), mock("d")]
    assert route(*generation, context=context).who_answers() == "h"
    assert [server.bodies[0][PARAMS] for server in generation] == [context[1].ticket] * 2
    assert [len(server.requests) for server in context] == [1, 1]


@pytest.mark.parametrize(
    "behave", [Handler.drop, refusing(400, PARAMS), lambda handler: handler.send_json({"choices": 1})]
)
def test_without_a_ticket_the_request_is_an_ordinary_one(route, mock, behave):
    router = route(generation := mock("g"), context=[mock("c", behave)])
    assert router.who_answers() == "g"
    assert (generation.bodies, router.metric("handoffs_total", outcome="skipped")) == ([{"prompt": "hi"}], 1)


@pytest.mark.parametrize("prompt", [["a", "b"], [[1], [2]]])
def test_a_batch_is_an_ordinary_request(route, mock, prompt):
    generation, context = mock("g"), mock("c")
    assert route(generation, context=[context]).who_answers(prompt=prompt) == "g"
    assert (context.bodies, generation.bodies) == ([], [{"prompt": prompt}])


def test_servers_with_different_secrets_cost_time_and_a_warning(route, mock, caplog):
    generation = mock("g", lambda handler: handler.refuse(400, PARAMS) if PARAMS in handler.body else handler.answer())
    router = route(generation, context=[context := mock("c")])
    assert router.who_answers() + router.who_answers() == "gg"
    eventually(lambda: len(context.released) == 2)
    assert caplog.text.count("g says no") == 1


@pytest.mark.parametrize(("behave", "status"), [(refusing(400), 400), (refusing(503), 503), (Handler.drop, 502)])
def test_pages_are_released_if_generation_never_begins(route, mock, behave, status):
    router = route(mock("g", behave), context=[context := mock("c")])
    assert router.complete({"authorization": "Bearer k"}).status_code == status
    assert eventually(lambda: context.released) == [(context.ticket, "Bearer k")]


def test_a_client_that_leaves_during_the_context_step(route, mock):
    router = route(generation := mock("g"), context=[context := mock("c", Handler.hang)])
    with router.open_request():
        eventually(lambda: context.requests)
    eventually(lambda: context.num_left)
    assert (router.metric("open_requests"), generation.requests) == (0, [])


@pytest.mark.parametrize(("behave", "releases"), [(Handler.hang, 1), (Handler.hang_after_a_token, 0)])
def test_a_client_that_leaves_during_generation(route, mock, behave, releases):
    router = route(generation := mock("g", behave), context=[context := mock("c")])
    with router.open_request(stream=True) as connection:
        eventually(lambda: generation.requests if releases else read_until(connection, b"text"))
    eventually(lambda: generation.num_left and len(context.released) == releases)
    assert router.metric("handoffs_total", outcome="released") == releases


def test_a_client_cannot_bring_its_own_ticket(route, mock):
    router = route(generation := mock("g"), context=[context := mock("c")])
    response = router.complete(**{PARAMS: context.ticket})
    assert (response.status_code, response.json()["error"]["param"]) == (400, PARAMS)
    assert context.requests == generation.requests == []
