"""Which of a pool's ports another host can reach."""

import errno
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from kvrelay.bench.cluster import Cluster
from kvrelay.bench.pool_report import build_report
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.stores.mooncake.client_config import render, wait_for_master
from tests.pool.mooncake.helpers import BLOCKS, TOKENS, Prompt, joining
from tests.support.engines import BLOCK
from tests.support.hosts import add_link
from tests.support.mooncake import Master
from tests.support.servers import cached, complete, start_server, token_ids

pytestmark = pytest.mark.mooncake

OTHER_LINK = ("198.51.100.1", "2001:db8::1")
"""The first host's addresses on a second link, which no pool is given."""
OWN_PORT = 8000
"""Where the program that holds an endpoint listens for reasons of its own."""
HANDS_OFF = {"cache_transceiver_config": {}}


@pytest.fixture
def stack(hosts):
    add_link(*hosts, "other", ("198.51.100.1/24", "198.51.100.2/24"), ("2001:db8::1/64", "2001:db8::2/64"))
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def master_on(stack, tmp_path):
    def start(host, *flags):
        master = Master(tmp_path, *flags)
        stack.callback(master.stop)
        with host.inside():
            return master.start()

    return start


@pytest.fixture
def servers_on(stack, llama):
    def start(*plans):
        """Each plan is a host and settings."""
        cluster, servers = stack.enter_context(Cluster({"KVRELAY_HANDOFF_SECRET": "0123456789abcdef" * 2})), []
        cache = {"tokens_per_block": BLOCK, "max_tokens": 4096}
        for host, settings in plans:
            with host.inside():
                servers.append(start_server(cluster, llama, kv_cache_config=cache, **settings))
        for (host, _), server in zip(plans, servers, strict=True):
            with host.inside():
                server.wait_ready()
            stack.callback(kill_family, server.process.popen.pid)  # an orderly stop takes seconds
        return servers

    return start


def kill_family(pid):
    for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def reached(stranger, addresses, ports):
    return {port for port in ports for address in addresses if stranger.reaches(address, port)}


def hit(host, server, prompt):
    with host.inside():
        reply = complete(server, prompt.tokens, TOKENS)
        server.client.wait_for_saves()
    assert token_ids(reply) == prompt.expected
    return cached(reply)


def test_no_port_of_a_default_pool_accepts_another_host(hosts, master_on, servers_on, llama):
    home, stranger = hosts
    master = master_on(home, "--segment-size", "4MiB")
    server, capacity_server, no_pool = servers_on(
        (home, joining(master.pool, direct_reads=False) | HANDS_OFF),
        (home, joining(master.pool, role="capacity")),
        (home, HANDS_OFF),
    )
    prompt = Prompt(llama)
    assert hit(home, server, prompt) == {}
    with home.inside():
        server.client.reset_cache()
    assert hit(home, server, prompt) == {"pool": prompt.whole}  # by TCP, from the master's segment

    processes = [master.process, *(each.process.popen for each in (server, capacity_server, no_pool))]
    ports = [home.ports_of(process.pid) for process in processes]
    assert list(map(len, ports)) == [4, 6, 3, 4]
    everything = set().union(*ports)
    assert reached(home, ["127.0.0.1"], everything) == everything
    assert reached(stranger, [home.address, *OTHER_LINK], everything) == set()
    assert "all interfaces" not in server.process.log_tail()


def test_a_pool_on_one_link_gives_hits_there_and_is_closed_elsewhere(hosts, master_on, servers_on, llama, tmp_path):
    home, away = hosts
    master = master_on(home, "--host", home.address, "--segment-size", "4MiB", "--run-dir", tmp_path / "run")
    settings = joining(master.pool, direct_reads=False, run_dir=tmp_path / "run") | HANDS_OFF
    near, far = servers_on((home, settings), (away, settings))
    for writer, reader in (((home, near), (away, far)), ((away, far), (home, near))):
        prompt = Prompt(llama)  # it lands in the master's segment, which `near` reaches by TCP on their own host
        assert (hit(*writer, prompt), hit(*reader, prompt)) == ({}, {"pool": prompt.whole})

    prompt = Prompt(llama)
    with home.inside():
        held = complete(near, prompt.tokens, TOKENS, disaggregated_params={"request_type": "context_only"})
    with away.inside():
        reply = complete(far, prompt.tokens, TOKENS, disaggregated_params=held.choices[0].disaggregated_params)
        assert (token_ids(reply), far.client.metrics()["handoff_pages_received_total"]) == (prompt.expected, BLOCKS)

    metrics_port = master.manifest["metrics_port"]
    ports = home.ports_of(master.process.pid) | home.ports_of(near.process.popen.pid)
    on_loopback = {metrics_port, int(near.url.rpartition(":")[2])}
    assert reached(away, [home.address], ports) == ports - on_loopback
    assert reached(away, OTHER_LINK, ports) == set()

    report = [sys.executable, "-m", "kvrelay", "mooncake-pool-report", "--run-dir", tmp_path / "run", "--json"]
    with home.inside():
        assert json.loads(subprocess.check_output(report))["live"]["capacity_bytes"] == 12 << 20


def test_the_http_port_opens_on_the_address_that_is_named_for_it(hosts, master_on, tmp_path):
    home, away = hosts
    flags = ("--metrics-host", OTHER_LINK[0], "--segment-size", "4MiB", "--run-dir", tmp_path / "run")
    port = master_on(home, "--host", home.address, *flags).manifest["metrics_port"]
    assert (away.reaches(OTHER_LINK[0], port), away.reaches(home.address, port)) == (True, False)
    with away.inside():
        assert build_report(tmp_path / "run").live.capacity_bytes == 4 << 20


class Endpoint:
    """In a process with no privileges. Mooncake's threads stay in the namespace in which they first ran."""

    def __init__(self, host, *arguments):
        script = Path(__file__).with_name("endpoint_process.py")
        command = ["setpriv", "--bounding-set=-all", sys.executable, script, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with host.inside():
            self.process = subprocess.Popen(command, env=os.environ | {"OWN_PORT": str(OWN_PORT)}, **pipes)
        self._host, self.state = host, self.process.stdout.readline().strip()

    @property
    def ports(self):
        return self._host.ports_of(self.process.pid) - {OWN_PORT}

    def go_on(self, line=""):
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


@pytest.fixture(params=["member", "hand-off"])
def start_endpoint(request, hosts, master_on, stack):
    pool = [master_on(hosts[0]).pool] if request.param == "member" else []

    def start(address="127.0.0.1"):
        endpoint = Endpoint(hosts[0], address, *pool)
        stack.enter_context(endpoint.process)
        stack.callback(endpoint.process.kill)
        return endpoint

    return start


def test_connections_from_before_the_binding_are_ended(hosts, start_endpoint, stack):
    (home, stranger), endpoint = hosts, start_endpoint()
    addresses = [(home.address, port) for port in endpoint.ports] * 3  # handshakes are taken in turn, so some queue
    with stranger.inside():
        connections = [stack.enter_context(socket.create_connection(each, timeout=2)) for each in addresses]
    assert endpoint.go_on() == "started"
    assert [connection.recv(1) for connection in connections] == [b""] * 6


def test_a_connection_that_stays_half_open_stops_the_start(hosts, start_endpoint, stack):
    (home, stranger), endpoint = hosts, start_endpoint()
    home.ip("neigh", "replace", stranger.address, "lladdr", "02:00:00:00:00:01", "dev", "eth0")  # replies are lost
    with stranger.inside():
        connection = stack.enter_context(socket.socket())
    connection.settimeout(0.2)
    assert connection.connect_ex((home.address, min(endpoint.ports))) == errno.EAGAIN
    assert "cannot be cut off" in endpoint.go_on()
    assert endpoint.ports == set()


def test_a_kernel_that_refuses_the_binding_stops_the_start(start_endpoint):
    endpoint = start_endpoint()
    assert "Linux 5.7, or CAP_NET_RAW" in endpoint.go_on("old kernel")
    assert endpoint.ports == set()


@pytest.mark.parametrize("address", ["0.0.0.0", "192.0.2.2"])
def test_an_address_that_no_interface_has_stops_the_start(start_endpoint, address):
    endpoint = start_endpoint(address)
    assert f"cannot listen on {address}, which no interface of this host has" in endpoint.state
    assert endpoint.ports == set()


def test_an_alias_is_listened_on_and_the_programs_own_ports_are_left_alone(hosts, start_endpoint):
    home, away = hosts
    home.ip("address", "add", "192.0.2.7/24", "dev", "eth0", "label", "eth0:1")
    endpoint = start_endpoint("192.0.2.7")
    assert endpoint.go_on() == "started"
    ports = {*endpoint.ports, OWN_PORT}
    assert (len(ports), reached(away, ["192.0.2.7"], ports)) == (3, ports)
    assert reached(away, OTHER_LINK, ports) == {OWN_PORT}


def test_a_name_that_is_loopback_only_at_home_gives_way_to_the_address_towards_the_master(
    hosts, master_on, monkeypatch
):
    config = MooncakeStoreConfig(pool=str(master_on(hosts[0], "--host", hosts[0].address).pool), local_hostname="node")
    monkeypatch.setattr(socket, "gethostbyname", {"node": "127.0.1.1"}.get)
    with hosts[1].inside():
        assert render(config, wait_for_master(config)).local_hostname.startswith(f"{hosts[1].address}:")
