"""`python -m tests.soak.slow_link`, as root: a hit over ever slower links, beside computing the same prompt."""

import os
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

from kvrelay.bench.cluster import Cluster
from tests.mooncake.helpers import joining
from tests.mooncake.hosts import two_hosts
from tests.support.models import SMOL, random_prompt
from tests.support.mooncake import Master
from tests.support.servers import start_server

RATES = ("1gbit", "100mbit", "10mbit", "1mbit")
PROMPT_TOKENS = 1024
ROUNDS = 3
_seeds = count()


def first_token(host, server, prompt, **fields):
    with host.inside():
        reply = server.client.stream(prompt=prompt, max_tokens=1, **fields)
    return reply.first_token_s, reply.cached_tokens


def main(stack):
    far, near = stack.enter_context(two_hosts())
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    with near.inside():  # beside the reader, so that only pages cross the slow way
        master = Master(folder, "--host", near.address).start()
    stack.callback(master.stop)
    cluster = stack.enter_context(Cluster({"OMP_NUM_THREADS": "1"}))
    servers = {}
    for host, store in ((far, joining(master.pool, "512MiB")), (near, joining(master.pool, 0, role="consumer"))):
        with host.inside():
            servers[host] = start_server(cluster, SMOL, dtype="bfloat16", **store)
    for host, server in servers.items():
        with host.inside():
            server.wait_ready()

    prompt = random_prompt(PROMPT_TOKENS)
    first_token(far, servers[far], prompt)
    with far.inside():
        servers[far].client.wait_for_saves()
    first_token(near, servers[near], prompt, cache_salt="warm-up")
    for rate in RATES:
        far.limit_sending(rate)
        ratios, loaded = [], []
        for _ in range(ROUNDS):
            cold, _ = first_token(near, servers[near], prompt, cache_salt=str(next(_seeds)))
            with near.inside():
                servers[near].client.reset_cache()
            hit, cached = first_token(near, servers[near], prompt)
            ratios.append(hit / cold)
            loaded.append(cached)
        print(f"{rate}: cold {cold:.2f} s; hit / cold {median(ratios):.2f}, worst {max(ratios):.2f}; loaded {loaded}")


if __name__ == "__main__":
    os.environ["KVRELAY_LOG_LEVEL"] = "WARNING"
    with ExitStack() as cleanup:
        main(cleanup)
