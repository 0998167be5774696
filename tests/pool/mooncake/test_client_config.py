"""What a client is set up with. None of this needs a master."""

import json
import re

import pytest

from kvrelay.errors import ConfigError
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.stores.mooncake import client_config
from kvrelay.pool.stores.mooncake.client_config import CONFIG_VARIABLE, rdma_devices, render, wait_for_master
from kvrelay.pool.stores.mooncake.manifest import Manifest, read_manifest
from kvrelay.system.memory import available_memory
from kvrelay.system.sizes import GIB, MIB

MANIFEST = Manifest(master_server_address="127.0.0.1:1")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_an_unaffordable_segment_is_refused_with_a_size_that_fits(monkeypatch):
    monkeypatch.setattr(client_config, "available_memory", lambda: GIB)
    with pytest.raises(ConfigError, match="2GiB is more than") as refusal:
        render(MooncakeStoreConfig(segment_size="2GiB"), MANIFEST)
    offered = re.search(r"up to (\S+) fits", str(refusal.value))[1]
    assert GIB / 2 < render(MooncakeStoreConfig(segment_size=offered), MANIFEST).global_segment_size < GIB
    assert render(MooncakeStoreConfig(), MANIFEST).global_segment_size == GIB // 16


def test_a_size_with_no_unit_is_questioned():
    with pytest.raises(ConfigError, match="is in bytes"):
        render(MooncakeStoreConfig(segment_size=16), MANIFEST)


V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/memory.current": MIB,
    "sys/fs/cgroup/job/step/memory.stat": "inactive_file 0",
    "sys/fs/cgroup/job/memory.max": 10 * MIB,
    "sys/fs/cgroup/job/memory.current": 8 * MIB,
    "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {MIB}",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 10 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 8 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {MIB}",
}


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER], ids=["v2", "v1"])
def test_an_enclosing_cgroup_limits_the_memory(tmp_path, files):
    assert available_memory(tmp_path) > 10 * MIB
    assert available_memory(write_files(tmp_path, files)) == 3 * MIB


def test_an_inherited_file_wins_and_the_log_says_what_it_changed(tmp_path, monkeypatch, caplog):
    inherited = {"global_segment_size": "2MiB", "local_hostname": "localhost:1", "of_another_program": 1}
    monkeypatch.setenv(CONFIG_VARIABLE, str(write_files(tmp_path, {"c.json": json.dumps(inherited)}) / "c.json"))
    first, second = (render(MooncakeStoreConfig(segment_size="8MiB"), MANIFEST) for _ in range(2))
    assert first.global_segment_size == 2 * MIB
    assert f"global_segment_size {8 * MIB} -> {2 * MIB}" in caplog.text
    assert first.local_hostname.startswith("localhost:")
    assert first.local_hostname != second.local_hostname


def test_rdma_devices_are_those_with_an_active_port(tmp_path):
    with pytest.raises(ConfigError, match="set device_name, or use tcp"):
        rdma_devices(write_files(tmp_path, {"mlx5_0/ports/1/state": "1: DOWN"}))
    active = dict.fromkeys(["mlx5_2/ports/1/state", "mlx5_1/ports/1/state", "mlx5_1/ports/2/state"], "4: ACTIVE")
    assert rdma_devices(write_files(tmp_path, active)) == ["mlx5_1", "mlx5_2"]


def test_the_manifests_protocol_is_the_default_and_a_named_device_beats_detection(monkeypatch):
    monkeypatch.setattr(client_config, "rdma_devices", lambda: ["a", "b"])
    manifest = MANIFEST.model_copy(update={"protocol": "rdma"})
    assert render(MooncakeStoreConfig(), manifest).device_name == "a,b"
    assert render(MooncakeStoreConfig(device_name="c"), manifest).device_name == "c"
    assert render(MooncakeStoreConfig(protocol="tcp"), manifest).device_name == ""


def test_the_wait_for_a_master_ends(tmp_path):
    with pytest.raises(ConfigError, match=r"gave up waiting for the manifest .*pool\.json"):
        wait_for_master(MooncakeStoreConfig(pool=str(tmp_path / "pool.json"), master_timeout=0.01))


def test_a_manifest_of_a_later_version_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="format version 2"):
        read_manifest(write_files(tmp_path, {"pool.json": '{"format_version": 2}'}) / "pool.json")
