"""A context server's process is killed while its pages are on their way."""

from itertools import count

import psutil
import pytest

from kvrelay.bench.cluster import Cluster
from kvrelay.core.request import CachedTokens
from kvrelay.core.tickets import SECRET_VARIABLE
from tests.support.engines import BLOCK, whole_blocks
from tests.support.models import random_prompt, reference_tokens
from tests.support.servers import complete, engine_process, start_server

pytestmark = pytest.mark.mooncake

SECRET = "0123456789abcdef"


def kill_at_third_read(process, transport):
    read, numbers = transport.read, count(1)

    def read_or_kill(*arguments):
        if next(numbers) == 3:
            process.kill()
            psutil.wait_procs([process], timeout=2)
        return read(*arguments)

    transport.read = read_or_kill


def test_the_generation_server_computes_what_did_not_arrive(llama, start_engine, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    generation, prompt = start_engine(llama, cache_transceiver_config={}), random_prompt(3200)
    with Cluster({SECRET_VARIABLE: SECRET}) as cluster:
        cache = {"max_tokens": 8192, "tokens_per_block": BLOCK}
        context = start_server(cluster, llama, cache_transceiver_config={}, kv_cache_config=cache).wait_ready()
        prefill = complete(context, prompt, disaggregated_params={"request_type": "context_only"})
        kill_at_third_read(engine_process(context), generation.engine._handoff_worker._transport)

        answer = generation.generate(prompt, ticket=prefill.choices[0].disaggregated_params["encoded_opaque_state"])

    assert (answer.tokens, answer.cached) == (reference_tokens(llama, prompt), CachedTokens())
    assert 0 < generation.metric("handoff_pages_received_total") < whole_blocks(prompt) // BLOCK
    assert (generation.metric("handoff_failures_total"), generation.metric("pages_in_use")) == (1, 0)
