"""The router in front of mock servers that each serve whole requests."""

import math

import pytest

from kvrelay.errors import ConfigError
from kvrelay.router.run import base_urls
from kvrelay.web.request import MAX_BODY_BYTES
from tests.router.mocks import Handler, documents, read_until, refusing
from tests.support.waiting import eventually

FAULTS = {
    "500": refusing(500),
    "503": refusing(503),
    "429": refusing(429),
    "a dropped connection": Handler.drop,
    "an empty stream": Handler.begin_stream,
    "an error as the first event": lambda handler: handler.begin_stream({"error": {"message": "late"}}),
    "not JSON": lambda handler: (handler.send_head(200, {}), handler.wfile.write(b"<html>")),
    "a cut body": lambda handler: handler.send_head(200, {"content-length": "99"}),
    "a redirect": lambda handler: handler.send_head(307, {"location": "/v1/completions"}),
}


def test_fields_and_the_headers_that_matter_are_passed_on(route, mock):
    router = route(server := mock("a"))
    headers = [("authorization", "Bearer k"), ("x-cache-salt", "é".encode()), ("x-cache-salt", "2"), ("cookie", "c")]
    body = '{"prompt": "ü", "new": {"a": [1e-7, null, 100000000000000000000]}, "temperature": NaN}'
    router.post("/v1/chat/completions", content=body, headers=[*headers, ("x-session-id", "s")])
    (seen,) = server.requests
    assert math.isnan(seen.body.pop("temperature"))
    assert (seen.path, seen.body) == ("/v1/chat/completions", {"prompt": "ü", "new": {"a": [1e-7, None, 10**20]}})
    assert [salt.encode("latin-1").decode() for salt in seen.headers.get_all("x-cache-salt")] == ["é", "2"]
    assert [seen.headers[name] for name in ("authorization", "x-session-id", "cookie")] == ["Bearer k", "s", None]


def test_a_trace_goes_on_and_a_byte_order_mark_does_not(route, mock):
    router, body = route(server := mock("a")), b'{"prompt": [1,  2]}'
    router.post("/v1/completions", content=b"\xef\xbb\xbf" + body, headers={"traceparent": "00-1-2-01"})
    (seen,) = server.requests
    assert (seen.headers["traceparent"], int(seen.headers["content-length"])) == ("00-1-2-01", len(body))


def test_lookups_are_relayed_and_take_no_turn(route, mock):
    router = route(a := mock("a"), b := mock("b"))
    assert router.who_answers() == "a"
    assert router.get("/v1/models").json() == {"path": "/v1/models"}
    assert router.who_answers() == "b"
    assert router.get("/v1/models/org/a%20b%3F").json() == {"path": "/v1/models/org/a%20b%3F"}
    for path in ("/tokenize", "/detokenize"):
        assert router.post(path, json={}).status_code == 200
    assert (a.requests[-1].path, b.requests[-1].path) == ("/tokenize", "/detokenize")


def test_a_conversation_is_named_by_the_body_or_else_by_a_header(route, mock):
    router = route(mock("a"), mock("b"), policy="conversation")
    assert router.who_answers({"x-session-id": "x"}) + router.who_answers({"x-session-id": "y"}) == "ab"
    assert router.who_answers({"x-session-id": "x"}, conversation_params={"conversation_id": "y"}) == "b"
    assert router.who_answers({"x-correlation-id": "y"}, conversation_params=[7]) == "b"


def test_a_token_is_passed_on_at_once_and_its_stream_counts_as_load(route, mock):
    router = route(a := mock("a", Handler.pause_after_a_token), mock("b"), policy="least-load")
    with router.open_request(stream=True) as connection:
        read_until(connection, b'"text": "a"')
        assert [router.who_answers() for _ in range(3)] == ["b"] * 3
        assert router.metric("open_requests", server=a.url) == 1
        a.may_go_on.set()
        read_until(connection, b"[DONE]")
    assert (router.metric("open_requests"), router.metric("requests_total", outcome="answered")) == (0, 4)


@pytest.mark.parametrize("behave", [Handler.hang, Handler.hang_after_a_token])
def test_a_client_that_leaves_is_passed_on_and_not_retried(route, mock, behave):
    router = route(a := mock("a", behave), b := mock("b"))
    with router.open_request(stream=True) as connection:
        eventually(lambda: a.requests if behave is Handler.hang else read_until(connection, b"text"))
    eventually(lambda: a.num_left)
    assert (router.metric("open_requests"), router.metric("requests_total", outcome="cancelled")) == (0, 1)
    assert b.requests == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_before_the_first_token_is_retried_elsewhere(route, mock, fault):
    router = route(a := mock("a", FAULTS[fault]), b := mock("b"))
    assert router.who_answers(stream=True) == "b"
    assert a.bodies == b.bodies
    assert router.metric("requests_total", server=a.url, outcome="failed") == 1


def test_a_break_after_the_first_token_is_the_last_event(route, mock):
    router = route(mock("a", lambda handler: handler.begin_stream(handler.token())), b := mock("b"))
    token, last = documents(router.complete(stream=True))
    assert (token["choices"], last["error"]["message"]) == ([{"text": "a"}], "the server's stream broke off")
    assert b.requests == []


def test_a_refusal_is_passed_on_and_not_retried(route, mock):
    response = route(mock("a", refusing(400, "top_k")), b := mock("b")).complete()
    error = {"message": "a says no", "type": "invalid_request_error", "param": "top_k", "code": "no"}
    assert (response.status_code, response.json(), b.requests) == (400, {"error": error}, [])


def test_three_servers_are_tried_at_most(route, mock):
    servers = [mock(name, refusing(503)) for name in "abcd"]
    response = route(*servers).complete()
    assert (response.status_code, response.json()["error"]["message"]) == (503, "c says no")
    assert [len(server.requests) for server in servers] == [1, 1, 1, 0]


def test_a_reply_has_a_deadline_and_a_size(route, mock, monkeypatch):
    a = mock("a", Handler.hang)
    assert route(a, reply_timeout_s=0.5).complete().status_code == 504
    eventually(lambda: a.num_left == len(a.requests))
    monkeypatch.setattr("kvrelay.router.reply.MAX_REPLY_BYTES", 16)
    router = route(mock("b"))
    assert all("larger than 16B" in router.complete(stream=stream).text for stream in (False, True))


def test_a_dead_server_is_marked_by_the_first_request_to_it(route, mock):
    router = route(a := mock("a"), b := mock("b"))
    a.stop()
    assert [router.who_answers() for _ in range(4)] == ["b"] * 4
    assert router.metric("requests_total", server=a.url) == 1
    assert router.get("/health").json() == {"status": "ok", "servers": {"up": 1, "down": 1}}
    b.stop()
    assert [router.complete().status_code, router.complete().status_code] == [502, 503]
    assert router.get("/health").status_code == 503


def test_a_server_that_was_down_is_tried_if_there_is_no_other(route, mock):
    (a := mock("a")).health = 503
    assert route(a).who_answers() == "a"


def test_an_unhealthy_server_finishes_its_stream_and_gets_no_more_until_it_recovers(route, mock, quick_checks):
    router = route(a := mock("a", Handler.pause_after_a_token), mock("b"))
    with router.open_request(stream=True) as connection:
        read_until(connection, b"text")
        a.health = 503
        eventually(lambda: not router.metric("server_up", server=a.url))
        assert [router.who_answers() for _ in range(2)] == ["b", "b"]
        a.may_go_on.set()
        assert b"error" not in read_until(connection, b"[DONE]")
    a.health = 200
    eventually(lambda: router.metric("server_up", server=a.url))
    assert router.who_answers() == "a"


def test_a_request_on_a_frozen_server_moves_to_another(route, mock, quick_checks, monkeypatch):
    router = route(a := mock("a", Handler.hang), b := mock("b"), reply_timeout_s=3600)
    with router.open_request() as connection:
        eventually(lambda: a.requests)
        monkeypatch.setattr("kvrelay.router.backend.CHECK_TIMEOUT_S", 0.5)
        a.health = None
        read_until(connection, b'"text": "b"')
    assert len(b.requests) == 1


def test_bad_requests_reach_no_server(route, mock):
    router = route(server := mock("a"))
    assert router.post("/v1/completions", content="[1").status_code == 400
    assert router.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert "x-cache-salt header must be UTF-8" in router.complete({"x-cache-salt": b"\xff"}).text
    assert router.get("/v1/models/%2e%2e/%2e%2e/metrics").status_code == 400
    assert router.post("/release_handoff", json={}).status_code == 404
    assert (server.requests, server.released) == ([], [])


def test_a_chat_has_room_for_images(route, mock):
    router = route(server := mock("a"))
    assert router.post("/v1/chat/completions", json={"messages": "a" * MAX_BODY_BYTES}).status_code == 200
    assert len(server.bodies[0]["messages"]) == MAX_BODY_BYTES


def test_the_key_guards_all_but_health(route, mock):
    router = route(mock("a"), api_key="k")
    assert [router.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
    assert router.complete({"authorization": "Bearer j"}).status_code == 401
    assert router.who_answers({"authorization": "Bearer k"}) == "a"


def test_urls_as_people_write_them():
    given = ["localhost:1", " http://localhost:1/v1/", "HTTPS://[::1]:2/llm/"]
    assert base_urls(given) == ["http://localhost:1", "https://[::1]:2/llm"]


@pytest.mark.parametrize("url", ["", "ftp://a", "a:port", "a:99999", "http://[::1", "a?b", "a..b", "me:secret@a"])
def test_a_bad_url(url):
    with pytest.raises(ConfigError, match="a server's URL") as raised:
        base_urls([url])
    assert "secret" not in str(raised.value)
