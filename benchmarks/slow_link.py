"""Time a hit over ever slower links, beside computing the same prompt. It needs root."""

import os
import tempfile
from itertools import count
from pathlib import Path
from statistics import median

from kvrelay.bench.cluster import Cluster
from kvrelay.checkpoint.files import resolve_model
from tests.support.hosts import two_hosts
from tests.support.models import SMOL, random_prompt
from tests.support.mooncake import Master

ROUNDS = 3
_salts = count()


class Remote:
    """A server, and the host from which it can be reached."""

    def __init__(self, host, cluster, options, **store):
        self.host, cache = host, {"max_tokens": 2 * max(options.lengths)}
        settings = {"dtype": "bfloat16", "device": options.device, "load_format": options.load_format, **store}
        with host.inside():
            self.server = cluster.start_server(host.address, options.model, kv_cache_config=cache, **settings)

    def first_token(self, prompt, **fields):
        with self.host.inside():
            reply = self.server.client.stream(prompt=prompt, max_tokens=1, **fields)
            self.server.client.wait_for_saves()
            self.server.client.reset_cache()
        return reply.first_token_s, reply.cached_tokens


def start(options, stack):
    """(writer, reader)"""
    # Fetched from here, since the two hosts reach only each other.
    options.model = resolve_model(options.model, weights=options.load_format != "dummy")
    far, near = stack.enter_context(two_hosts())
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    with near.inside():  # beside the reader, so that only pages cross the slow way
        master = Master(folder, "--host", near.address).start()
    stack.callback(master.stop)
    cluster = stack.enter_context(Cluster({"OMP_NUM_THREADS": "1"}))
    pool = f"file://{master.pool}"
    writer = Remote(far, cluster, options, pool=pool, segment_size=options.segment_size)
    reader = Remote(near, cluster, options, pool=pool, segment_size=0, role="consumer")
    for remote in (writer, reader):
        with remote.host.inside():
            remote.server.wait_ready()
    return writer, reader


def compare(reader, prompt):
    colds, hits, loaded = [], [], []
    for _ in range(ROUNDS):
        colds.append(reader.first_token(prompt, cache_salt=str(next(_salts)))[0])
        hit, cached = reader.first_token(prompt)
        hits.append(hit / colds[-1])
        loaded.append(cached)
    return f"cold {median(colds):.3f} s; hit / cold {median(hits):.2f}, worst {max(hits):.2f}; loaded {loaded}"


def add_options(parser):
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--segment-size", default="512MiB")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024])
    parser.add_argument("--rates", nargs="+", default=["1gbit", "100mbit", "10mbit", "1mbit"])


def main(options, stack):
    os.environ["KVRELAY_LOG_LEVEL"] = "WARNING"
    writer, reader = start(options, stack)
    prompts = [random_prompt(length, seed=length) for length in options.lengths]
    for prompt in prompts:
        writer.first_token(prompt)
        reader.first_token(prompt, cache_salt="warm-up")
    for rate in options.rates:
        writer.host.limit_sending(rate)
        for prompt in prompts:
            print(f"{rate}, {len(prompt)} tokens: {compare(reader, prompt)}")
