"""Two context servers, a generation server that only lends memory, and the router, on real Mooncake."""

import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import pytest

from kvrelay.bench.cluster import Cluster, Server
from kvrelay.bench.pool_report import build_report
from kvrelay.system.sizes import MIB
from tests.router.mocks import RouterClient, read_until
from tests.support.models import random_prompt, reference_tokens
from tests.support.mooncake import freeze, has_ended
from tests.support.servers import cached, complete, engine_process, start_server, token_ids
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake

NEVER_MS = 3_600_000
"""So that no timeout frees pages which should have been released."""


@dataclass
class Job:
    contexts: list[Server]
    generation: Server
    router: Server
    client: RouterClient
    run_dir: Path

    def wait_until_no_page_is_held(self):
        for server in (*self.contexts, self.generation):
            complete(server, [5], 1)  # once it is answered, the engine has seen all that was sent before it
            eventually(
                lambda server=server: not any(map(server.client.metrics().get, ("pages_in_use", "handoffs_held")))
            )

    def wait_for_request_on(self, *servers):
        return eventually(lambda: [each for each in servers if self.client.metric("open_requests", server=each.url)])[0]

    def holder(self):
        (server,) = (each for each in self.contexts if each.client.metrics()["handoffs_held"])
        return server


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    with Cluster({"KVRELAY_HANDOFF_SECRET": "a secret that only these servers share"}) as cluster:
        pool = cluster.start_pool("mooncake", 64 * MIB) | {
            "kv_connector_config": {"mooncake_store": {"run_dir": run_dir}}
        }

        def start(name, transceiver, **settings):
            section = {"backend": "MOONCAKE", **transceiver}
            return start_server(cluster, tiny_model(), name=name, cache_transceiver_config=section, **pool | settings)

        generation = start("generation", {}, role="capacity")
        contexts = [start(name, {"kv_transfer_timeout_ms": NEVER_MS}, role="both", segment_size=0) for name in "AB"]
        for server in (generation, *contexts):
            server.wait_ready()
        router = cluster.start_router([generation], "--policy", "round-robin", context=contexts).wait_ready()
        with RouterClient(router.url) as client:
            yield Job(contexts, generation, router, client, run_dir)


@contextmanager
def frozen(*servers):
    """Only their engines, so they still pass for healthy."""
    engines = list(map(engine_process, servers))
    try:
        for engine in engines:
            freeze(engine)
        yield
    finally:
        for engine in engines:
            engine.resume()


def test_a_conversation_alternates_between_context_servers_and_hits(job, llama):
    history, before = random_prompt(100), job.generation.client.metrics()
    for turn, expected in enumerate([{}, {"pool": 96}, {"device": 96, "pool": 32}, {"device": 128, "pool": 64}]):
        streamed = {"stream": True, "stream_options": {"include_usage": True}} if turn % 2 else {}
        reply = complete(job.router, history, headers={"x-session-id": "one"}, **streamed)
        chunks = list(reply) if streamed else [reply]
        tokens = [token for chunk in chunks if chunk.choices for token in token_ids(chunk)]
        assert (tokens, cached(chunks[-1])) == (reference_tokens(llama, history), expected)
        history += tokens + random_prompt(40, seed=turn + 1)
        job.contexts[turn % 2].client.wait_for_saves()

    after = job.generation.client.metrics()
    partial_blocks = sum(length % 32 for length in (100, 148, 196, 244))  # only whole ones are handed over
    assert after["prompt_tokens_computed_total"] - before["prompt_tokens_computed_total"] == partial_blocks
    job.wait_until_no_page_is_held()

    def landed():
        return {row.role: (row.pages_written, row.pages_landed) for row in build_report(job.run_dir).rows}

    eventually(lambda: landed() == {"both": (244 // 32, 0), "capacity": (0, 244 // 32)})


def test_several_choices_share_one_ticket_and_a_batch_needs_none(job, llama):
    prompts = [random_prompt(100, seed) for seed in (20, 21, 22)]
    expected = [reference_tokens(llama, prompt) for prompt in prompts]
    assert [choice.token_ids for choice in complete(job.router, prompts[0], n=2).choices] == [expected[0]] * 2
    assert [choice.token_ids for choice in complete(job.router, prompts[1:]).choices] == expected[1:]
    job.wait_until_no_page_is_held()


def test_a_client_leaves_while_its_prompt_is_computed(job):
    with frozen(*job.contexts):
        with job.client.open_request(prompt=random_prompt(200, seed=10)):
            job.wait_for_request_on(*job.contexts)
        eventually(lambda: not job.client.metric("open_requests"))
    job.wait_until_no_page_is_held()


def test_a_client_leaves_before_its_pages_are_collected(job):
    with frozen(job.generation):
        with job.client.open_request(prompt=random_prompt(200, seed=11)):
            job.wait_for_request_on(job.generation)
            holder = job.holder()
        eventually(lambda: not holder.client.metrics()["handoffs_held"])
    job.wait_until_no_page_is_held()


def test_a_client_leaves_during_its_stream(job):
    before = job.generation.client.metrics()["generation_tokens_total"]
    with job.client.open_request(
        prompt=random_prompt(200, seed=12), stream=True, max_tokens=3800, ignore_eos=True
    ) as stream:
        read_until(stream, b"choices")
    job.wait_until_no_page_is_held()
    assert job.generation.client.metrics()["generation_tokens_total"] - before < 3800


def test_a_forged_ticket_is_a_400(job):
    prompt = random_prompt(100, seed=13)
    real = complete(job.contexts[0], prompt, disaggregated_params={"request_type": "context_only"})
    params = real.choices[0].disaggregated_params
    ticket = params["encoded_opaque_state"]
    altered = ticket[:20] + ("A" if ticket[20] != "A" else "B") + ticket[21:]
    for forged in (altered, base64.b64encode(b"made up").decode()):
        with pytest.raises(openai.BadRequestError) as raised:
            complete(job.generation, prompt, disaggregated_params=params | {"encoded_opaque_state": forged})
        assert raised.value.param == "disaggregated_params"
    # The generation server would take this real ticket, so only the router can be the one that refuses it.
    with pytest.raises(openai.BadRequestError, match="is set by this router") as raised:
        complete(job.router, prompt, disaggregated_params=params)
    assert raised.value.param == "disaggregated_params"
    assert job.holder() is job.contexts[0]
    complete(job.generation, prompt, disaggregated_params=params)
    job.wait_until_no_page_is_held()


def test_a_context_server_is_killed_before_its_pages_are_collected(job, llama):
    """Last, since it leaves one context server."""
    prompt, before = random_prompt(200, seed=14), job.generation.client.metrics()
    with ThreadPoolExecutor(1) as client, frozen(job.generation):
        reply = client.submit(complete, job.router, prompt)
        job.wait_for_request_on(job.generation)
        job.contexts.remove(holder := job.holder())
        for process in (engine_process(holder), psutil.Process(holder.process.popen.pid)):
            process.kill()
            eventually(lambda process=process: has_ended(process))
    assert (token_ids(reply.result()), cached(reply.result())) == (reference_tokens(llama, prompt), {})
    assert job.generation.client.metrics()["handoff_failures_total"] == before["handoff_failures_total"] + 1

    for _ in range(2):  # the other context server takes every turn
        again = complete(job.router, prompt)
        assert token_ids(again) == token_ids(reply.result())
    assert cached(again) == {"device": 192}
    job.wait_until_no_page_is_held()
