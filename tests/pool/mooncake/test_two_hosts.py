"""Real servers that can reach each other only over a link."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from kvrelay.bench.cluster import Cluster
from tests.pool.mooncake.helpers import BLOCKS, TOKENS, Prompt, joining
from tests.support.engines import BLOCK
from tests.support.mooncake import Master
from tests.support.servers import cached, complete, engine_process, start_server, token_ids
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake


class Node:
    """A server, and the host from which it can be reached."""

    def __init__(self, host, cluster, model, pool):
        settings = joining(pool, "8MiB", transfer_batch_size=4, load_timeout_ms=3000)
        settings["enable_chunked_prefill"] = False  # so a load starts at the head, which the model cannot take over
        self.host = host
        with host.inside():
            self.server = start_server(
                cluster, model, kv_cache_config={"tokens_per_block": BLOCK, "max_tokens": 4096}, **settings
            )

    def wait_ready(self):
        with self.host.inside():
            self.server.wait_ready()

    def kill(self):
        engine_process(self.server).kill()
        self.server.process.popen.kill()

    def from_pool(self, prompt):
        with self.host.inside():
            reply = complete(self.server, prompt.tokens, TOKENS)
            self.server.client.wait_for_saves()
        assert token_ids(reply) == prompt.expected
        assert set(cached(reply)) <= {"pool"}
        return cached(reply).get("pool", 0)

    def metrics(self):
        with self.host.inside():
            return self.server.client.metrics()

    def health(self):
        with self.host.inside():
            return httpx.get(f"{self.server.url}/health", trust_env=False).json()["pool"]

    def segments_mapped(self):
        words = Path(f"/proc/{engine_process(self.server).pid}/maps").read_text().split()
        return {word for word in words if "kvrelay-segment" in word}

    def bytes_received(self):
        lines = Path(f"/proc/{self.server.process.popen.pid}/net/dev").read_text().splitlines()
        return next(int(line.partition(":")[2].split()[0]) for line in lines if "eth0:" in line)


def is_shared(prompt, writer, reader):
    assert writer.from_pool(prompt) == 0
    return reader.from_pool(prompt) == prompt.whole


def test_a_prefix_crosses_the_link_and_a_cut_costs_only_the_rest_of_it(hosts, llama, tmp_path):
    master = Master(tmp_path, "--host", hosts[0].address)
    with ExitStack() as stack:
        stack.callback(master.stop)
        cluster = stack.enter_context(Cluster())
        a, b = (Node(host, cluster, llama, master.pool) for host in hosts)
        with a.host.inside():
            master.start()
        short, long = Prompt(llama), Prompt(llama, blocks=100)
        a.wait_ready()
        b.wait_ready()

        assert [a.from_pool(prompt) for prompt in (short, long)] == [0, 0]
        assert b.from_pool(short) == short.whole
        metrics = b.metrics()
        assert (metrics["pool_pages_loaded_total"], metrics["pool_pages_read_directly_total"]) == (BLOCKS, 0)
        assert len(b.segments_mapped()) == 1 and b.segments_mapped().isdisjoint(a.segments_mapped())

        a.host.limit_sending("2mbit")
        some_pages_in = b.bytes_received() + 40 * metrics["pool_bytes_loaded_total"] / BLOCKS
        with ThreadPoolExecutor() as threads:
            loading = threads.submit(b.from_pool, long)
            eventually(lambda: b.bytes_received() > some_pages_in)
            a.host.ip("link", "set", "eth0", "down")
        assert 0 < loading.result() < long.whole
        eventually(lambda: b.health() == "degraded")
        assert b.metrics()["pages_in_use"] == 0

        a.host.limit_sending("1gbit")
        a.host.ip("link", "set", "eth0", "up")
        eventually(lambda: b.health() == "ok")
        eventually(lambda: is_shared(Prompt(llama), a, b))
        for node in (a, b):
            node.kill()  # an orderly stop takes seconds
