"""What an operator sees of real servers: metrics, the access log, and spans at a collector."""

import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.bench.cluster import Cluster
from kvrelay.config.load import load_settings
from kvrelay.errors import ConfigError
from kvrelay.pool.stores.folder.files import slot_bytes
from kvrelay.pool.stores.folder.usage import read_usage
from tests.support.adapters import save_adapter
from tests.support.grpc_server import GrpcServer, failure_of
from tests.support.models import random_prompt
from tests.support.scripted import ScriptedServer
from tests.support.servers import MODEL_NAME, sdk, start_server
from tests.support.settings import waiting_pool
from tests.support.templates import HERMES, save_tokenizer
from tests.support.waiting import eventually

KEY, SALT = "private-key", "private-salt"
PAGE_BYTES, POOL_PAGES, DEVICE_PAGES = 16400, 24, 16
CLIENT_SPAN = "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans if self.path == "/v1/traces" else ():
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def servers(model, collector, tmp_path_factory):
    adapter = save_adapter(tmp_path_factory.mktemp("adapter"), model)
    flags = ("--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}", "--lora", f"tuned={adapter}")
    with Cluster({"OMP_NUM_THREADS": "1", "OTEL_BSP_SCHEDULE_DELAY": "50"}) as cluster:
        pool = waiting_pool(cluster.start_pool("folder", POOL_PAGES * slot_bytes(PAGE_BYTES)))
        cache = {"max_tokens": 32 * DEVICE_PAGES}
        http = start_server(cluster, model, *flags, "--api-key", KEY, kv_cache_config=cache, **pool)
        grpc = GrpcServer(cluster, model, *flags)
        yield http.wait_ready(), grpc.wait_ready()


@pytest.fixture
def server(servers):
    return servers[0]


def post(server, path, headers=(), **body):
    headers = {"authorization": f"Bearer {KEY}", **dict(headers)}
    return httpx.post(server.url + path, json=body, headers=headers, timeout=120)


def complete(server, prompt, headers=(), **fields):
    fields = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "temperature": 0, "cache_salt": SALT, **fields}
    reply = post(server, "/v1/completions", headers, **fields)
    eventually(lambda: not server.client.metrics()["pool_saves_pending"])
    return reply


def families(server):
    return list(text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text))


def scrape(server):
    """By name, and then by the labels' values in the order of their names."""
    values = defaultdict(dict)
    for sample in (sample for family in families(server) for sample in family.samples):
        values[sample.name.removeprefix("kvrelay_")][tuple(v for _, v in sorted(sample.labels.items()))] = sample.value
    return values


def rises(server, before, name):
    now = scrape(server)[name]
    return {labels: rise for labels, value in now.items() if (rise := value - before[name].get(labels, 0))}


def logged(server, request_id):
    def find():
        lines = server.process.log_file.read_text().splitlines()
        return [line for line in lines if f" id={json.dumps(request_id)} " in line]

    [line] = eventually(find)
    return line.partition(" INFO ")[2]


def trace(collector, trace_id, count):
    def find():
        spans = [span for span in collector.spans if span.trace_id.hex() == trace_id]
        return len(spans) >= count and spans

    return {span.name: span for span in eventually(find)}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_the_docs_list_every_metric_with_its_labels_and_no_other(server):
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    rows = [row.split("|") for row in page.partition("\n## Metrics")[2].partition("\n## ")[0].splitlines()]
    cells = [[re.findall(r"`(\w+)`", cell) for cell in row[1:3]] for row in rows if len(row) > 3]
    listed = {f"kvrelay_{name}": set(labels) for names, labels in cells for name in names}
    exposed = {
        family.name + "_total" * (family.type == "counter"): family.samples[0].labels.keys() - {"le"}
        for family in families(server)
        if not family.name.endswith("_created")
    }
    assert listed == exposed


def test_requests_errors_and_latency_are_counted_by_model(server):
    before = scrape(server)
    complete(server, [5, 6], model="tuned", n=2)
    complete(server, [5, 6])
    complete(server, [5] * 1000, model="tuned")
    assert rises(server, before, "requests_total") == {
        ("tuned", "length"): 2,
        ("tuned", "invalid"): 1,
        (MODEL_NAME, "length"): 1,
    }
    assert rises(server, before, "http_requests_total") == {
        ("tuned", "/v1/completions", "200"): 1,
        ("tuned", "/v1/completions", "400"): 1,
        (MODEL_NAME, "/v1/completions", "200"): 1,
    }
    for name in ("time_to_first_token", "request_duration", "request_queue_time"):
        assert rises(server, before, f"{name}_seconds_count") == {("tuned",): 2, (MODEL_NAME,): 1}
    assert rises(server, before, "inter_token_latency_seconds_count") == {("tuned",): 6, (MODEL_NAME,): 3}


def test_a_stop_string_is_no_cancellation(tmp_path):
    scripted = ScriptedServer(save_tokenizer(tmp_path, HERMES))
    assert scripted.chat("one two three", stop=" two").choices[0].message.content == "one"
    ended = re.findall(r'kvrelay_requests_total{.*outcome="(\w+)"} 1', scripted.http.get("/metrics").text)
    assert ended == ["stop"]


def test_a_client_that_leaves_is_a_cancellation(server):
    before = scrape(server)
    body = {"prompt": [5], "max_tokens": 500, "n": 8, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, headers={"x-api-key": KEY}, timeout=120):
        pass
    eventually(lambda: rises(server, before, "requests_total") == {(MODEL_NAME, "cancelled"): 8})


def test_a_pool_hit_shows_its_bytes_its_time_and_what_it_saved(server):
    prompt = random_prompt(200, seed=1)
    complete(server, prompt)
    post(server, "/reset_prefix_cache")
    before = scrape(server)
    assert complete(server, prompt).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
    assert rises(server, before, "loaded_bytes_total") == {("pool",): 6 * PAGE_BYTES}
    assert rises(server, before, "load_duration_seconds_count") == {("pool",): 1}
    assert rises(server, before, "lookup_duration_seconds_count") == {(): 1}
    assert rises(server, before, "compute_seconds_saved_total")[()] > 0
    assert rises(server, before, "cache_misses_total") == {}


def test_evictions_and_misses_are_counted_by_cause(server):
    prompts = [random_prompt(8 * 32 + 1, seed=seed) for seed in range(10, 14)]
    for prompt in prompts[:3]:
        complete(server, prompt)
    before = scrape(server)
    full = {("pool",): POOL_PAGES * slot_bytes(PAGE_BYTES)}
    assert before["pool_used_bytes"] == before["pool_capacity_bytes"] == full
    complete(server, prompts[3])
    assert rises(server, before, "evicted_pages_total").keys() == {("capacity", "device"), ("capacity", "pool")}
    assert rises(server, before, "evicted_pages_total")["capacity", "pool"] == 8
    assert rises(server, before, "compute_seconds_saved_total") == {}
    post(server, "/reset_prefix_cache")
    reply = complete(server, prompts[0])
    assert "cache_miss" not in reply.text
    assert rises(server, before, "cache_misses_total") == {("new_prompt",): 1, ("evicted",): 1}
    assert rises(server, before, "evicted_pages_total")["reset", "device"] >= 8


def test_a_folder_without_a_readable_index_has_no_size(tmp_path):
    assert read_usage(tmp_path, shared=False, is_lower=False) is None
    (tmp_path / "kvrelay-v2").mkdir(mode=0o700)
    (tmp_path / "kvrelay-v2/index.db").write_bytes(b"damaged" * 1000)
    assert read_usage(tmp_path, shared=False, is_lower=False) is None


def test_a_request_has_one_id_in_its_reply_and_in_the_log(server):
    reply = sdk(server, KEY).completions.create(model="tuned", prompt=random_prompt(20, seed=2), max_tokens=1)
    assert re.fullmatch(
        r'POST /v1/completions 200 id="[0-9a-f]{32}" client="127.0.0.1" seconds=[\d.]+ model="tuned" outcome=length '
        r"prompt_tokens=20 cached_tokens=0 output_tokens=1",
        logged(server, reply._request_id),
    )
    forged = 'a" outcome=stop %s \\'
    refusal = httpx.post(f"{server.url}/v1/messages", headers={"x-request-id": forged})
    assert refusal.headers["x-request-id"] == refusal.headers["request-id"] == forged
    assert logged(server, forged).startswith(r'POST /v1/messages 401 id="a\" outcome=stop %s \\" client=')


@pytest.mark.parametrize("offered", [b"", b"x" * 201, b"a\tb", "é".encode(), b"\xff"])
def test_an_unfit_id_is_replaced(server, offered):
    reply = complete(server, [5], {"x-request-id": offered})
    assert reply.status_code == 200 and re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


def test_a_pool_hit_is_traced_in_the_clients_trace(server, collector):
    prompt, trace_id = random_prompt(100, seed=3), "ab" * 16
    complete(server, prompt, {"traceparent": f"00-{'cd' * 16}-{CLIENT_SPAN}-00"})
    post(server, "/reset_prefix_cache")
    complete(server, prompt, {"traceparent": f"00-{trace_id}-{CLIENT_SPAN}-01", "x-request-id": "traced"})
    spans = trace(collector, trace_id, 7)
    call, generate = spans.pop("POST /v1/completions"), spans.pop("generate")
    assert (call.parent_span_id.hex(), generate.parent_span_id) == (CLIENT_SPAN, call.span_id)
    assert {span.parent_span_id for span in spans.values()} == {generate.span_id}
    assert attributes(call)["kvrelay.request_id"] == "traced"
    assert attributes(generate)["kvrelay.cached_tokens.pool"] == 96
    in_order = [spans[name] for name in ("lookup", "load", "prefill", "decode")]
    times = [time for span in in_order for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [call.start_time_unix_nano, spans["queue"].start_time_unix_nano, *times, call.end_time_unix_nano]
    assert times == sorted(times) and len(set(times)) >= 7
    assert [span for span in collector.spans if span.trace_id.hex() == "cd" * 16] == [], "it was not to be sampled"


def test_a_grpc_call_is_logged_and_traced(servers, collector):
    grpc, trace_id = servers[1], "ef" * 16
    grpc.complete([5, 6], request_id="line\nbreak", metadata=[("traceparent", f"00-{trace_id}-{CLIENT_SPAN}-01")])
    spans = trace(collector, trace_id, 5)
    assert spans.keys() == {"gRPC Generate", "generate", "queue", "prefill", "decode"}
    assert logged(grpc, attributes(spans["gRPC Generate"])["kvrelay.request_id"]).startswith("gRPC Generate OK ")
    failure_of(grpc.generate([5], request_id="unknown", lora_config={"task_id": 987654}))
    assert re.match(f'gRPC Generate INVALID_ARGUMENT .* model="{MODEL_NAME}" outcome=invalid', logged(grpc, "unknown"))


def test_nothing_private_is_shown(server, collector):
    headers = {"traceparent": "private-nonsense", "x-session-id": "private-conversation"}
    assert [complete(server, prompt, headers).status_code for prompt in ([5], "private-prompt")] == [200, 400]
    assert complete(server, "private-prompt", model="private-model").status_code == 404
    for method, path in [("GET", "/v1/responses/private-id?private=1"), ("GET", "/private"), ("private", "/version")]:
        httpx.request(method, server.url + path, headers={"x-api-key": KEY})
    last = complete(server, [5], {"traceparent": f"00-{'12' * 16}-{CLIENT_SPAN}-01", "tracestate": "private"})
    trace(collector, "12" * 16, 5)
    logged(server, last.headers["x-request-id"])
    shown = [httpx.get(f"{server.url}/metrics").text, server.process.log_file.read_text(), str(collector.spans)]
    assert [("/v1/responses/{response_id}" in text, "private" in text.lower()) for text in shown] == [(True, False)] * 3


def test_a_collector_that_is_no_http_url_is_refused():
    with pytest.raises(ConfigError, match="OTLP/HTTP"):
        load_settings("model", otlp_traces_endpoint="grpc://localhost:4317")
