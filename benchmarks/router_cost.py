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
    """The median wait. Each request has a new salt, so all of its prompt enters the index."""
    connection, waits = HTTPConnection(url.removeprefix("http://")), []
    path, encoded = "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body).encode()
    for _ in range(count):
        began = time.perf_counter()
        connection.request("POST", path, encoded, {"x-cache-salt": str(began)})
        if (answer := connection.getresponse().read()) != b"{}":
            raise RuntimeError(answer)
        waits.append(time.perf_counter() - began)
    connection.close()
    return median(waits)


def add_options(parser):
    parser.add_argument("--requests", type=int, default=500)


def main(options, stack):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Answer))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    stub, cluster = SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}"), stack.enter_context(Cluster())
    routers = {policy: cluster.start_router([stub], "--policy", policy) for policy in POLICIES}
    for kind, body in bodies(random.Random(0)).items():
        direct_s = measure(stub.url, body, options.requests)
        for policy, router in routers.items():
            process = psutil.Process(router.wait_ready().process.popen.pid)
            measure(router.url, body, 20)
            before = sum(process.cpu_times()[:2])
            added_s = measure(router.url, body, options.requests) - direct_s
            cpu_s = (sum(process.cpu_times()[:2]) - before) / options.requests
            print(f"{kind}, {policy}: {cpu_s * 1e3:.2f} ms of the router's CPU, {added_s * 1e3:.2f} ms more to wait")
