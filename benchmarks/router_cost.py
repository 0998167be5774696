"""Measure what the router adds to a request of 32,768 tokens, in front of a server that answers at once."""

import json
import random
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from types import SimpleNamespace

import psutil

from kvrelay.bench.cluster import Cluster

TOKENS = 32768
_IN_A_ROW = 20
POLICIES = ("round-robin", "cache-aware")


class Answer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}")

    do_POST = do_GET


def bodies(rng):
    def text(tokens):
        return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz     \n", k=4 * tokens))

    turns = [{"role": ("user", "assistant")[number % 2], "content": text(TOKENS // 64)} for number in range(64)]
    return {
        "text": {"prompt": text(TOKENS)},
        "64 messages": {"messages": turns},
        "token ids": {"prompt": rng.choices(range(150_000), k=TOKENS)},
    }


def measure(url, body, count):
    """The waits. Each request has a new salt, so all of its prompt enters the index."""
    connection, waits = HTTPConnection(url.removeprefix("http://")), []
    path, encoded = "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body).encode()
    for _ in range(count):
        began = time.perf_counter()
        connection.request("POST", path, encoded, {"x-cache-salt": str(began)})
        if (answer := connection.getresponse().read()) != b"{}":
            raise RuntimeError(answer)
        waits.append(time.perf_counter() - began)
    connection.close()
    return waits


def in_turns(targets, body, count):
    """In a random order, so that all share the machine's slow spells and none always follows another."""
    waits, rng = {name: [] for name in targets}, random.Random(0)
    for _ in range(0, count, _IN_A_ROW):
        for name, target in rng.sample(list(targets.items()), len(targets)):
            waits[name] += measure(target.url, body, _IN_A_ROW)
    return waits


def add_options(parser):
    parser.add_argument("--requests", type=int, default=1000)


def main(options, stack):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Answer))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    stub, cluster = SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}"), stack.enter_context(Cluster())
    routers = {policy: cluster.start_router([stub], "--policy", policy) for policy in POLICIES}
    processes = {policy: psutil.Process(router.wait_ready().process.popen.pid) for policy, router in routers.items()}
    for kind, body in bodies(random.Random(0)).items():
        before = {policy: sum(process.cpu_times()[:2]) for policy, process in processes.items()}
        waits = in_turns({"direct": stub, **routers}, body, options.requests)
        for policy, process in processes.items():
            cpu_s = (sum(process.cpu_times()[:2]) - before[policy]) / len(waits[policy])
            added_s = median(waits[policy]) - median(waits["direct"])
            print(f"{kind}, {policy}: {cpu_s * 1e3:.2f} ms of the router's CPU, {added_s * 1e3:.2f} ms more to wait")
