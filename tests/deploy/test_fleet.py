"""The chart's own commands and settings run on loopback, and a real Prometheus scrapes them."""

import json
import math
import re
import subprocess
from contextlib import ExitStack

import httpx
import pytest
import yaml

from kvrelay.bench.client import ServerClient
from kvrelay.bench.cluster import Process, Server, free_port
from tests.deploy.tools import ALERTS, DEPLOY, pod, render, settings_text
from tests.support.models import random_prompt
from tests.support.waiting import eventually

pytestmark = [pytest.mark.mooncake, pytest.mark.timeout(900)]
KEY = "secret"


class Pods:
    """Runs containers' arguments as processes. Only addresses and mount points are changed."""

    def __init__(self, folder, cleanup):
        self._folder, self._cleanup = folder, cleanup
        self.ports = []

    def start(self, objects, component, port, **changes):
        folder = self._folder / str(port)
        folder.mkdir()
        changes = {"0.0.0.0": "127.0.0.1", "$(POD_IP)": "127.0.0.1", "=8000": f"={port}", **changes}
        changes = {"/tmp/": f"{folder}/", "/etc/kvrelay": str(folder), '"/pool': f'"{self._folder}', **changes}

        def moved(text):
            return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)

        (folder / "settings.json").write_text(moved(settings_text(objects)))
        [container] = pod(objects, component)["spec"]["containers"]
        arguments = [each if each.startswith("/") else moved(each) for each in container["args"]]
        process = Process(component, ["kvrelay", *arguments], folder / "log", {"KVRELAY_API_KEY": KEY})
        self._cleanup.callback(lambda: print(process.stop(), process.log_tail()))
        self.ports.append(port)
        return Server(process, ServerClient(f"http://127.0.0.1:{port}"))


def release(model, store):
    cache = {"max_tokens": 512}
    settings = {"device": "cpu", "dtype": "float32", "kv_cache_config": cache}
    settings["kv_connector_config"] = {f"{store}_store": {"wait_for_pool": True, "load_timeout_ms": 30000}}
    pool = {"store": store, "mooncake": {"segmentSize": "32MiB"}, "folder": {"maxSize": "1MiB"}}
    return render(model=str(model), pool=pool, server={"settings": settings}, master={"openMetrics": True})


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    """A router and a server on Mooncake, and two servers on a folder."""
    folder = tmp_path_factory.mktemp("fleet")
    with ExitStack() as cleanup:
        pods, (rpc, metrics, port) = Pods(folder, cleanup), [free_port() for _ in range(3)]
        mooncake, on_folder = release(model, "mooncake"), release(model, "folder")
        pods.start(mooncake, "master", metrics, **{"50051": str(rpc), "9004": str(metrics)})
        servers = [
            pods.start(mooncake, "server", port, **{"llm-master:50051": f"localhost:{rpc}"}),
            pods.start(mooncake, "router", free_port(), **{"llm-server:8000": f"localhost:{port}"}),
            *(pods.start(on_folder, "server", free_port()) for _ in range(2)),
        ]
        yield [server.wait_ready() for server in servers], start_prometheus(folder, pods.ports, cleanup)


def start_prometheus(folder, ports, cleanup):
    """It has no API key."""
    job = {"job_name": "llm", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]}
    intervals = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config = {"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = cleanup.enter_context(subprocess.Popen(["prometheus", *flags], cwd=folder))
    cleanup.callback(process.terminate)

    def query(expression):
        """Its values that are numbers."""
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
        except httpx.TransportError:
            return []
        assert reply.status_code in (200, 503), reply.text
        results = reply.json()["data"]["result"] if reply.is_success else []
        return [value for each in results if math.isfinite(value := float(each["value"][1]))]

    eventually(lambda: query("count(count_over_time(up[1m]) > 1 and up == 1)") == [len(ports)], timeout_s=120)
    return query


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, headers={"x-api-key": KEY}, timeout=120)


def pooled_tokens(server, prompt):
    reply = post(server, "/v1/completions", prompt=prompt, max_tokens=4, ignore_eos=True)
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens_by_source"]["pool"]


def test_every_dashboard_query_has_data(fleet):
    (server, router, first, second), query = fleet
    for seed in range(3):
        prompt = random_prompt(200, seed=seed)
        assert pooled_tokens(router, prompt) == pooled_tokens(first, prompt) == 0
        eventually(lambda: not any(each.client.metrics()["pool_saves_pending"] for each in (server, first)))
        post(server, "/reset_prefix_cache")
        assert pooled_tokens(router, prompt) == pooled_tokens(second, prompt) == 192
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [each.replace("$job", ".*").replace("$__rate_interval", "5m") for each in queries]
    for counter in ('kvrelay_loaded_bytes_total{tier="pool"}', "kvrelay_pool_used_bytes"):
        eventually(lambda counter=counter: len(query(f"{counter} > 0")) == 2, timeout_s=60)
    assert len(queries) > 25 and [each for each in queries if not query(each)] == []


def test_every_metric_that_an_alert_reads_exists(fleet):
    names = set(re.findall(r"kvrelay_\w+(?:\{.*?\})?", ALERTS.read_text()))
    assert names and [name for name in names if not fleet[1](name)] == []
    assert fleet[1]('ALERTS{alertstate="firing"}') == []
