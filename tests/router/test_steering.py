"""The `/cache` routes of two real servers on one folder, and of the router in front of them."""

from types import SimpleNamespace

import httpx
import pytest

from kvrelay.bench.cluster import Cluster
from kvrelay.system.sizes import MIB
from tests.support.models import random_prompt, reference_tokens
from tests.support.servers import MODEL_NAME, cached, chat, complete, start_server, token_ids


@pytest.fixture(scope="module")
def fleet(model):
    with Cluster() as cluster:
        pool = cluster.start_pool("folder", 4 * MIB)
        a, b = [each.wait_ready() for each in [start_server(cluster, model, name=name, **pool) for name in "ab"]]
        yield SimpleNamespace(a=a, b=b, router=cluster.start_router([a, b]).wait_ready(), cluster=cluster)


def steer(server, action, status=200, headers=None, **body):
    reply = httpx.post(f"{server.url}/cache/{action}", json=body, headers=headers, timeout=120)
    assert reply.status_code == status, reply.text
    return reply.json()


def sources(answer):
    assert sum(answer["cached_tokens_by_source"].values()) == answer["cached_tokens"]
    return {source: count for source, count in answer["cached_tokens_by_source"].items() if count}


def test_a_prefetched_prompt_is_a_device_hit(fleet, model):
    prompt = random_prompt(200, 1)
    complete(fleet.a, prompt[:130])
    fleet.a.client.wait_for_saves()
    assert sources(steer(fleet.b, "lookup", prompt=prompt)) == {"pool": 128}
    assert sources(steer(fleet.router, "lookup", prompt=prompt)) == {"device": 128}
    assert sources(steer(fleet.b, "prefetch", prompt=prompt)) == {"device": 128}
    answer = steer(fleet.b, "prefetch", prompt=prompt, compute=True)
    assert (answer["prompt_tokens"], sources(answer)) == (200, {"device": 192})
    reply = complete(fleet.b, prompt)
    assert (cached(reply), token_ids(reply)) == ({"device": 192}, reference_tokens(model, prompt))


def test_the_router_sends_a_request_where_it_prefetched(fleet):
    for seed in range(10, 14):
        steer(fleet.router, "prefetch", prompt=(prompt := random_prompt(200, seed)), model=MODEL_NAME, compute=True)
        assert cached(complete(fleet.router, prompt)) == {"device": 192}


def test_messages_and_text_name_the_prompt_that_a_request_would_have(smol):
    messages, text = [{"role": "user", "content": "Apples and pears. " * 20}], "Plums and figs. " * 20
    answers = [steer(smol, "prefetch", compute=True, **named) for named in ({"messages": messages}, {"prompt": text})]
    for answer, reply in zip(answers, (chat(smol, messages, max_tokens=1), complete(smol, text, 1)), strict=True):
        assert answer["prompt_tokens"] == reply.usage.prompt_tokens
        assert answer["prompt_tokens"] - 32 <= answer["cached_tokens"] <= cached(reply)["device"]


def test_a_conversation_is_found_on_the_server_that_had_its_last_turn(fleet):
    prompt, named = random_prompt(200, 2), {"conversation_id": "c", "cache_salt": "talk"}
    for server, end in ((fleet.a, 70), (fleet.b, 200)):
        complete(server, prompt[:end], conversation_params={"conversation_id": "c"}, cache_salt="talk")
        server.client.wait_for_saves()
    assert steer(fleet.router, "pin", ttl_seconds=60, **named) == {"pinned_tokens": 192}
    assert steer(fleet.router, "release", **named) == {"released_pages": 6}
    assert steer(fleet.router, "lookup", 404, conversation_id="c")["error"]["code"] == "conversation_not_found"
    assert steer(fleet.router, "delete", **named)["deleted_pages"] == 2 + 6 + 6
    assert steer(fleet.router, "lookup", prompt=prompt, cache_salt="talk")["cached_tokens"] == 0
    steer(fleet.router, "prefetch", 404, compute=True, **named)


def test_after_a_deletion_no_server_hits_the_salt_and_others_are_unchanged(fleet, model):
    prompt = random_prompt(100, 3)
    for server in (fleet.a, fleet.b):
        for salt in ("gone", "stays"):
            complete(server, prompt, cache_salt=salt, conversation_params={"conversation_id": "d"})
        server.client.wait_for_saves()
    assert steer(fleet.router, "delete", headers={"x-cache-salt": "gone"})["deleted_pages"] == 3 * 3
    steer(fleet.router, "lookup", 404, conversation_id="d", cache_salt="gone")
    assert steer(fleet.router, "lookup", prompt=prompt, cache_salt="gone")["cached_tokens"] == 0
    for server, salt, expected in [(fleet.a, "stays", 96), (fleet.b, "stays", 96), (fleet.b, "gone", 0)]:
        reply = complete(server, prompt, cache_salt=salt)
        assert (cached(reply).get("device", 0), token_ids(reply)) == (expected, reference_tokens(model, prompt))


def test_a_pin_over_the_quota_gets_429(fleet):
    complete(fleet.a, prompt := random_prompt(2500, 4), 1)
    fleet.a.client.wait_for_saves()
    assert "quota is 1" in steer(fleet.router, "pin", 429, prompt=prompt, ttl_seconds=60)["error"]["message"]


@pytest.mark.parametrize(
    ("action", "body", "param"),
    [
        ("lookup", {}, "prompt"),
        ("lookup", {"prompt": "a", "conversation_id": "c"}, "prompt"),
        ("lookup", {"prompt": [-1]}, "prompt"),
        ("pin", {"prompt": "a"}, "ttl_seconds"),
        ("pin", {"prompt": "a", "ttl_seconds": 0}, "ttl_seconds"),
        ("delete", {}, "cache_salt"),
        ("delete", {"cache_salt": "s", "prompt": None}, "prompt"),
        ("delete", {"cache_salt": "s", "prompt": ""}, "prompt"),
        ("delete", {"cache_salt": "s", "messages": []}, "messages"),
        ("delete", {"cache_salt": "s", "promt": "a"}, "promt"),
    ],
)
def test_a_call_that_does_not_say_what_it_means_is_refused(fleet, action, body, param):
    assert steer(fleet.router, action, 400, **body)["error"]["param"] == param


def test_a_deletion_or_release_that_misses_a_server_says_so(fleet, route):
    gone = fleet.cluster.start_router([fleet.a]).wait_ready()
    router = SimpleNamespace(url=route(fleet.a, gone).base_url)
    gone.process.stop()
    assert "1 of 2 servers did not release" in steer(router, "release", 503, prompt=[5])["error"]["message"]
    assert "1 of 2 servers did not delete" in steer(router, "delete", 503, cache_salt="s")["error"]["message"]
