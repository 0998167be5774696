"""Loading and unloading adapters on two real servers, by themselves and through the router."""

from types import SimpleNamespace

import httpx
import pytest

from kvrelay.bench.cluster import Cluster
from kvrelay.router.adapters import MAX_NAMES, FleetAdapters
from kvrelay.router.call import Call
from kvrelay.system.sizes import GIB
from tests.router.mocks import refusing
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.models import random_prompt
from tests.support.servers import MODEL_NAME, cached, complete, sdk, start_server, token_ids


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("xy"):
        save_adapter(root / name, model, seed)
    with Cluster() as cluster:
        pool, flags = cluster.start_pool("folder", GIB), ("--lora-root", str(root), "--max-lora-rank", "4")
        a, b = [each.wait_ready() for each in [start_server(cluster, model, *flags, name=n, **pool) for n in "ab"]]
        yield SimpleNamespace(a=a, b=b, router=cluster.start_router([a, b]).wait_ready(), root=root)


def post(server, path, status=200, **body):
    reply = httpx.post(server.url + path, json=body, timeout=120)
    assert reply.status_code == status, reply.text
    return reply


def load(server, name, path, status=200, **fields):
    return post(server, "/v1/load_lora_adapter", status, lora_name=name, lora_path=path, **fields)


def unload(server, name, status=200, **fields):
    return post(server, "/v1/unload_lora_adapter", status, lora_name=name, **fields)


def models(server):
    return [each.id for each in sdk(server).models.list()]


def test_an_adapter_is_loaded_replaced_and_unloaded_on_every_server(fleet, model):
    prompt, explained = random_prompt(70), {"explain_cache": True, "conversation_params": {"conversation_id": "c"}}
    x, y = (peft_tokens(model, fleet.root / name, prompt) for name in "xy")
    assert load(fleet.router, "sql", "x").text == "Success: LoRA adapter 'sql' added successfully."
    assert models(fleet.a) == models(fleet.b) == [MODEL_NAME, "sql"]
    cold = complete(fleet.a, prompt, model="sql", **explained)
    fleet.a.client.wait_for_saves()
    hit = complete(fleet.b, prompt, model="sql")
    assert load(fleet.router, "sql", "y", 400).json()["error"]["code"] == "lora_already_loaded"
    load(fleet.router, "sql", str(fleet.root / "y"), load_inplace=True, is_3d_lora_weight=False)
    assert post(fleet.router, "/cache/lookup", model="sql", prompt=prompt).json()["cached_tokens"] == 0
    replaced = complete(fleet.a, prompt, model="sql", **explained)

    assert x != y
    replies = [(token_ids(each), cached(each)) for each in (cold, hit, replaced)]
    assert replies == [(x, {}), (x, {"pool": 64}), (y, {})]
    assert replaced.usage.prompt_tokens_details.cache_miss["reason"] == "adapter_changed"
    assert 'model="sql"' in httpx.get(f"{fleet.a.url}/metrics").text

    assert unload(fleet.router, "sql", lora_int_id=1).text == "Success: LoRA adapter 'sql' removed successfully."
    assert models(fleet.a) == models(fleet.b) == [MODEL_NAME]
    assert 'model="sql"' not in httpx.get(f"{fleet.a.url}/metrics").text
    post(fleet.router, "/v1/completions", 404, model="sql", prompt=prompt)
    unload(fleet.router, "sql", 404)


def test_deleting_a_salt_reaches_what_an_unloaded_adapter_left(fleet):
    prompt, labels = random_prompt(70, 1), {"model": "gone", "cache_salt": "s"}
    load(fleet.a, "gone", "x")
    complete(fleet.a, prompt, **labels, conversation_params={"conversation_id": "c"})
    assert post(fleet.a, "/cache/lookup", **labels, conversation_id="c").json()["cached_tokens"] == 64
    unload(fleet.a, "gone")
    post(fleet.a, "/cache/delete", cache_salt="s")
    load(fleet.a, "gone", "x")
    post(fleet.a, "/cache/lookup", 404, **labels, conversation_id="c")
    assert cached(complete(fleet.a, prompt, **labels)) == {}
    unload(fleet.router, "gone")  # which only one server has


def test_a_load_that_only_some_servers_take_says_so_and_can_be_repeated(fleet, model):
    load(fleet.a, "half", "y")
    message = load(fleet.router, "half", "x", 503).json()["error"]["message"]
    assert "1 of 2 servers did not load the adapter, and 1 did" in message and "load_inplace" in message
    load(fleet.router, "half", "x", load_inplace=True)

    unload(fleet.b, "half")  # as if it had restarted
    for prompt in (random_prompt(40, seed) for seed in (2, 3)):
        assert token_ids(complete(fleet.router, prompt, model="half")) == peft_tokens(model, fleet.root / "x", prompt)
    unload(fleet.router, "half")


@pytest.mark.parametrize(
    ("name", "path", "status", "param"),
    [
        (MODEL_NAME, "x", 400, "lora_name"),
        ("", "x", 400, "lora_name"),
        ("n" * 257, "x", 400, "lora_name"),
        ("a", None, 400, "lora_path"),
        ("a", "..", 400, "lora_path"),
        ("a", "absent", 404, "lora_path"),
    ],
    ids=range(6),
)
def test_a_refusal_that_all_servers_give_is_passed_on(name, path, status, param, fleet):
    assert load(fleet.router, name, path, status).json()["error"]["param"] == param


def test_an_unload_that_one_server_fails_is_not_reported_as_done(mock, route):
    router = route(mock("a"), mock("b", refusing(500)), mock("c", refusing(404)))
    reply = router.post("/v1/unload_lora_adapter", json={"lora_name": "x"})
    assert reply.status_code == 503
    assert "1 of 3 servers did not unload the adapter, and 1 did: b says no" in reply.json()["error"]["message"]


def test_new_weights_give_a_name_new_prefixes_and_the_names_are_bounded():
    adapters, call = FleetAdapters(), Call("/v1/completions", [], {"model": "x", "prompt": "hello " * 50})

    def keys_after(*names):
        for name in names:
            adapters._note_change(name)
        return tuple(adapters.versioned(call).prompt.keys)

    before, first, unchanged, second = keys_after(), keys_after("x"), keys_after("y"), keys_after("x")
    assert first == unchanged and len({before, first, second}) == 3
    assert keys_after(*map(str, range(MAX_NAMES))) == before
