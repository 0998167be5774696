"""The chart, as real helm renders it."""

import json

import pytest
import yaml

from tests.deploy.tools import helm, pod, render, run, settings_text

SCRAPER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
OPENED = {"master": {"openMetrics": True}, "networkPolicy": {"scrapers": [SCRAPER]}}
VARIANTS = {
    "default": {},
    "folder": {"pool": {"store": "folder"}},
    "bare": {"pool": {"store": "none"}, "apiKeySecret": "", "allowAnyClient": True},
    "full": {
        **OPENED,
        "server": {
            "args": ["--served-model-name", "a: b"],
            "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
            "homeClaim": "home",
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        },
    },
}


def validate(objects, folder):
    (folder / "all.yaml").write_text(yaml.safe_dump_all(objects))
    return run("kubernetes-validate", "--strict", folder / "all.yaml")


def test_every_variant_passes_the_linter_and_kubernetes_schemas(tmp_path):
    for values in VARIANTS.values():
        assert (linted := helm("lint", "--strict", **values)).returncode == 0, linted.stdout
    objects = [each for values in VARIANTS.values() for each in render(**values).values()]
    result = validate(objects, tmp_path)
    assert result.returncode == 0 and result.stdout.count("INFO") == len(objects), result.stdout + result.stderr


def test_the_schemas_find_a_misspelt_field(tmp_path):
    objects = render()
    pod(objects, "server")["spec"]["terminationGracePeriod"] = 1
    assert validate([objects["Deployment", "llm-server"]], tmp_path).returncode


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"image": ""}, "set image"),
        ({"model": ""}, "set model"),
        ({"apiKeySecret": ""}, "set apiKeySecret"),
        ({"pool": {"store": "redis"}}, "store"),
        ({"networkPolicy": {"enable": False}}, "enable"),
        ({"server": {"settings": {"shutdown_timeout": 600}}}, "set shutdownTimeout"),
        ({"podMonitor": {"enabled": True}}, "networkPolicy.scrapers"),
    ],
)
def test_bad_values_are_refused(values, advice):
    result = helm("template", "llm", "--kube-version", "1.30.0", **values)
    assert result.returncode and advice in result.stderr


def test_a_pod_has_time_to_drain():
    objects = render(shutdownTimeout=300)
    assert json.loads(settings_text(objects))["shutdown_timeout"] == 300
    assert "--shutdown-timeout=300" in pod(objects, "router")["spec"]["containers"][0]["args"]
    for spec in (pod(objects, component)["spec"] for component in ("server", "router")):
        pause = spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert spec["terminationGracePeriodSeconds"] == pause + 300 + 20


def test_new_settings_replace_the_servers_and_keep_the_pool():
    changed = render(server={"settings": {"kv_connector_config": {"mooncake_store": {"replica_num": 2}}}})
    assert pod(changed, "server") != pod(render(), "server")
    store = json.loads(settings_text(changed))["kv_connector_config"]["mooncake_store"]
    assert (store["replica_num"], store["pool"]) == (2, "llm-master:50051")


def may_connect(objects, source, target, port):
    """By Kubernetes' rules, in which a missing or empty list matches everything."""

    def selects(selector, component):
        labels = pod(objects, component)["metadata"]["labels"] if ("Deployment", f"llm-{component}") in objects else {}
        return selector["matchLabels"].items() <= labels.items()

    def is_source(peer):
        return source == "scraper" if peer == SCRAPER else selects(peer["podSelector"], source)

    def admits(rule):
        ports, peers = [each["port"] for each in rule.get("ports", [])], rule.get("from")
        return (not ports or port in ports) and (not peers or any(map(is_source, peers)))

    specs = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    own = [spec for spec in specs if selects(spec["podSelector"], target)]
    return not own or any(admits(rule) for spec in own for rule in spec["ingress"])


@pytest.mark.parametrize("values", [{}, {"master": {"openMetrics": True}}, OPENED])
def test_only_servers_reach_the_pool(values):
    objects, scraper = render(**values), {"scraper"} if values is OPENED else set()

    def sources(target, port):
        return {each for each in ("server", "router", "scraper", "other") if may_connect(objects, each, target, port)}

    assert sources("master", 50051) == sources("server", 15500) == {"server"}
    assert sources("master", 9004) == scraper
    assert sources("server", 8000) == {"server", "router"} | scraper
    assert "other" in sources("router", 8000)
