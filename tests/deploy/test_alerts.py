"""Each rule fires on the fault that it is for, and no other rule does."""

import pytest
import yaml

from tests.deploy.tools import ALERTS, output_of

QUEUE = "kvrelay_request_queue_time_seconds_bucket"
HEALTHY = {
    "up": "1x50",
    'kvrelay_router_server_up{server="a"}': "1x50",
    'kvrelay_router_server_up{server="b"}': "1x50",
    'kvrelay_requests_total{outcome="stop"}': "0+100x50",
    'kvrelay_requests_total{outcome="invalid"}': "0+50x50",
    'kvrelay_requests_total{outcome="error"}': "0+1x50",
    f'{QUEUE}{{le="5"}}': "0+99x50",
    f'{QUEUE}{{le="10"}}': "0+100x50",
    f'{QUEUE}{{le="+Inf"}}': "0+100x50",
    "kvrelay_pool_degraded": "0x44 1 0x5",
    "kvrelay_pool_pages_rejected_total": "0+1x50",
    "kvrelay_pool_pages_saved_total": "0+100x50",
    "kvrelay_pool_save_failures_total": "0+1x50",
    'kvrelay_cache_misses_total{reason="evicted"}': "0+1x50",
}
A, B = (f'kvrelay_router_server_up{{server="{name}"}}' for name in "ab")
FAULTS = [
    ([], {}),
    (["NoServer", "ServerDown"], {A: "0x50", B: "0x50"}),
    (["NoServer"], {A: "1x30 stale", B: "1x30 stale"}),
    (["ServerDown"], {A: "0x50"}),
    (["RequestsFail"], {'kvrelay_requests_total{outcome="error"}': "0+20x50"}),
    (["QueueIsSlow"], {f'{QUEUE}{{le="5"}}': "0+50x50"}),
    (["PoolDegraded"], {"kvrelay_pool_degraded": "1x50"}),
    (["PagesRejected"], {"kvrelay_pool_pages_rejected_total": "0+20x50"}),
    (["SavesFail"], {"kvrelay_pool_save_failures_total": "0+50x50"}),
    (["CacheTooSmall"], {'kvrelay_cache_misses_total{reason="evicted"}': "0+50x50"}),
]


def test_promtool_passes_the_rules_and_each_has_a_case():
    output_of("promtool", "check", "rules", ALERTS)
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {f"KvRelay{name}" for names, _ in FAULTS for name in names}


@pytest.mark.parametrize(("names", "changes"), FAULTS)
def test_a_fault_fires_its_alerts(names, changes, tmp_path):
    firing = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "48m",
        "exp_samples": [{"labels": f'{{alertname="KvRelay{name}"}}', "value": 1} for name in names],
    }
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    output_of("promtool", "test", "rules", tmp_path / "case.yaml")
