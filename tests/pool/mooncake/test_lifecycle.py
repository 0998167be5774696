"""Starting and stopping the master and its servers, in any order."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.bench.cluster import Cluster, free_port
from kvrelay.bench.pool_report import build_report
from kvrelay.errors import ConfigError
from kvrelay.pool.stores.mooncake.client_config import is_listening
from kvrelay.pool.stores.mooncake.manifest import Manifest, write_atomically
from kvrelay.pool.stores.mooncake.master import MasterOptions, run_master
from kvrelay.system.sizes import MIB
from tests.pool.mooncake.helpers import BLOCKS, TOKENS, Prompt, joining
from tests.support.mooncake import has_ended
from tests.support.servers import cached, complete, engine_process, start_server, token_ids
from tests.support.waiting import eventually

pytestmark = pytest.mark.mooncake


def run_here(pool_file, **ports):
    ports = {"rpc_port": free_port(), "metrics_port": free_port(), **ports}
    plain = {"protocol": "tcp", "namespace": None, "eviction_ratio": 0.05, "run_dir": None, "segment_size": 0}
    stopped = threading.Event()
    stopped.set()
    run_master(MasterOptions(pool_file, "127.0.0.1", **ports, **plain), lambda: True)


@pytest.mark.parametrize("port", ["rpc_port", "metrics_port"])
def test_a_busy_port_is_named(tmp_path, port):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(ConfigError, match=port.replace("_", "-")):
        run_here(tmp_path / "pool.json", **{port: busy.getsockname()[1]})
    assert not (tmp_path / "pool.json").exists()


def test_a_live_masters_manifest_is_left_alone_and_a_stale_one_is_replaced(tmp_path):
    path = tmp_path / "pool.json"
    with socket.create_server(("127.0.0.1", 0)) as other:
        write_atomically(path, Manifest(master_server_address=f"127.0.0.1:{other.getsockname()[1]}"))
        with pytest.raises(ConfigError, match="belongs to the master that is running"):
            run_here(path)
    run_here(path)
    assert not path.exists()


def test_the_command_fails_and_the_manifest_goes_when_mooncake_dies(start_master):
    master = start_master("--segment-size", "4MiB")
    assert list(master.used_bytes()) == [master.manifest["master_segment"]]
    assert master.manifest["master_segment"] == master.manifest["master_server_address"]  # so a restart keeps it
    master.binary.kill()
    assert master.process.wait(30) == 1
    assert not master.pool.exists()


def test_the_masters_memory_outlives_every_server(start_master, start_engine, llama, tmp_path, caplog):
    """The first server starts before the master, and the second is the first restarted."""
    run_dir, prompt = tmp_path / "run", Prompt(llama)
    settings = joining(tmp_path / "pool.json", run_dir=run_dir)
    with ThreadPoolExecutor() as threads, caplog.at_level(logging.WARNING):
        starting = threads.submit(start_engine, llama, **settings)
        eventually(lambda: "waiting for the manifest" in caplog.text or starting.done())
        master = start_master("--segment-size", "8MiB", "--run-dir", run_dir)
    first, address = starting.result(), master.manifest["master_server_address"]
    assert prompt.from_pool(first) == 0
    first.close()

    second = start_engine(llama, **settings)
    assert prompt.from_pool(second) == prompt.whole
    second.close()
    master.stop()
    assert master.process.returncode == 0
    assert not master.pool.exists() and not is_listening(address)

    report = build_report(run_dir)
    assert (report.records, report.members, report.capacity_bytes, report.live) == (3, 2, 12 * MIB, None)
    assert {row.role: row.pages_landed for row in report.rows} == {"master": BLOCKS, "both": 0}


def test_a_server_stops_by_itself_while_the_master_is_frozen(start_master, llama):
    master, before, after = start_master(), Prompt(llama), Prompt(llama)
    with Cluster() as cluster:
        settings = joining(master.pool, load_timeout_ms=500) | {"kv_cache_config": {"max_tokens": 4096}}
        server = start_server(cluster, llama, **settings).wait_ready()
        assert token_ids(complete(server, before.tokens, TOKENS)) == before.expected
        server.client.wait_for_saves()
        master.freeze()
        reply, engine = complete(server, after.tokens, TOKENS), engine_process(server)
        assert (token_ids(reply), cached(reply)) == (after.expected, {})
        assert server.process.stop() == 0  # it would be killed if it overstayed
        assert has_ended(engine)
        assert "has not taken" not in server.process.log_tail()
