"""Check every answer of three servers while their pool keeps failing."""

import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.servers import complete, pool_health
from benchmarks.soak_faults import Chaos, FolderMember, MasterMember, OwnerMember, RouterMember, ServerMember
from benchmarks.soak_traffic import ANSWER_TOKENS, Traffic, make_corpus
from kvrelay.bench.cluster import Cluster
from kvrelay.system.sizes import MIB
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.support.mooncake import Master

_SETTLE_SECONDS = 60
_SERVERS = {
    "a": (("freeze",), {"segment_size": "1MiB"}),
    "b": (("freeze",), {"segment_size": 0, "direct_reads": False}),
    "c": (("freeze", "kill"), {"segment_size": "1MiB", "direct_reads": False, "stage_through_host": False}),
}
"""The faults and the settings of each. Two are never killed, so that a leak has the whole run in which to show.
They lend little, so that most pages are with the owners, which fail more often."""
_FOLDER_FAULTS = {"a": ("freeze",), "b": ("freeze", "kill"), "c": ("kill",)}
_METRICS = ("pool_pages_saved_total", "pool_pages_loaded_total", "pool_pages_rejected_total")
_METRICS += ("pool_load_failures_total", "pool_breaker_trips_total", "quarantined_bytes", "pages_in_use")
MAX_GROWTH_MIB = 24


def add_options(parser):
    parser.add_argument("--store", choices=("mooncake", "folder"), default="mooncake")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="Fixes the choices, not the timing.")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="gemma3_text")


def main(options, stack):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    print(f"seed {options.seed}, {options.architecture}, {options.store}, {options.minutes:g} minutes", flush=True)
    if problems := _soak(options, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack):
        raise AssertionError("\n".join(problems))  # on its way out it gains the servers' logs
    print("passed")


def _soak(options, folder, stack):
    rng, model = random.Random(options.seed), save_tiny_model(folder / "model", options.architecture)
    others, servers = (_start_folder if options.store == "folder" else _start_mooncake)(model, folder, stack)
    corpus = make_corpus(model, rng)
    for server in servers:
        server.wait_ready()
    router = RouterMember(stack.enter_context(Cluster()), servers)
    chaos = Chaos([*others, *servers, router], rng)
    memory = MemoryWatch([server for server in servers if "kill" not in server.faults])
    began = time.monotonic()
    with Traffic([*servers, router], corpus, rng) as traffic:
        while time.monotonic() - began < 60 * options.minutes and not traffic.problems:
            faults = chaos.episode()
            print(f"{time.monotonic() - began:5.0f} s  {memory.sample()}  after: {faults}", flush=True)
    problems = traffic.problems + memory.problems() + _final_problems(servers, corpus[-1][0], rng)
    problems += [f"{each.name} logged a traceback" for each in (*servers, router) if _has_traceback(each)]
    if not traffic.counts["requests with a pool hit"]:
        problems.append("no request had a pool hit")
    _print_counts({**traffic.counts, **chaos.counts}, servers, memory)
    return problems


def _start_folder(model, folder, stack):
    """In memory, and over a disk. Both are small, so that slots are reused under their readers."""
    memory, disk = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), "pool"), folder / "disk"
    store = {"path": memory, "max_size": "2MiB", "disk_path": disk, "disk_max_size": "6MiB", "load_timeout_ms": 1000}
    cluster = stack.enter_context(Cluster())
    servers = [ServerMember(cluster, model, name, faults, **store) for name, faults in _FOLDER_FAULTS.items()]
    return [FolderMember(memory), FolderMember(disk)], servers


def _start_mooncake(model, folder, stack):
    master = Master(folder)
    stack.callback(master.stop)
    master.start()
    owners = []
    for _ in range(2):
        owners.append(OwnerMember(master.pool))
        stack.callback(owners[-1].close)
    cluster = stack.enter_context(Cluster())
    servers = [
        ServerMember(cluster, model, name, faults, pool=str(master.pool), load_timeout_ms=1000, **store)
        for name, (faults, store) in _SERVERS.items()
    ]
    return [MasterMember(master), *owners], servers


def _final_problems(servers, turn, rng):
    problems = []
    for writer, reader in zip(servers, servers[1:] + servers[:1], strict=True):
        if not _comes_true(_shares, writer.live, reader.live, turn, rng):
            problems.append(f"{reader.name} no longer hits the pages of {writer.name}")
    for server in servers:
        if not _comes_true(_is_at_rest, server.live):
            problems.append(f"{server.name} holds pages, or its pool is degraded: {server.live.client.metrics()}")
    return problems


def _has_traceback(member):
    return any("Traceback" in log.read_text(errors="replace") for log in member.logs)


def _shares(writer, reader, turn, rng):
    salt = f"final-{rng.getrandbits(64)}"
    first = complete(writer, turn.prompt, ANSWER_TOKENS, cache_salt=salt)
    writer.client.wait_for_saves()
    second = complete(reader, turn.prompt, ANSWER_TOKENS, cache_salt=salt)
    assert first.tokens == second.tokens == turn.answer
    return second.cached["pool"] > 0


def _is_at_rest(server):
    metrics = server.client.metrics()
    return metrics["pages_in_use"] == metrics["pool_saves_pending"] == 0 and pool_health(server) == "ok"


def _comes_true(condition, *arguments):
    deadline = time.monotonic() + _SETTLE_SECONDS
    while not (holds := condition(*arguments)) and time.monotonic() < deadline:
        time.sleep(1)
    return holds


def _print_counts(counts, servers, memory):
    for name, count in sorted(counts.items()):
        print(f"{count:12,}  {name}")
    metrics = {server.name: server.live.client.metrics() for server in servers}
    for name in _METRICS:
        print(f"{name}: " + ", ".join(f"{server} {values[name]:,.0f}" for server, values in metrics.items()))
    for server, quarters in memory.quarters().items():
        print(f"private memory of {server}, by quarter: " + ", ".join(f"{mib:.1f}" for mib in quarters) + " MiB")


class MemoryWatch:
    """Whether the servers that are never restarted keep growing."""

    def __init__(self, servers):
        self._samples = {server: [] for server in servers}

    def sample(self):
        """Resident memory less what is shared, as segments come and go with their owners."""
        for server, samples in self._samples.items():
            usage = [process.memory_info() for process in server.processes()]
            samples.append(sum(each.rss - each.shared for each in usage) / MIB)
        return ", ".join(f"{server.name} {samples[-1]:.0f} MiB" for server, samples in self._samples.items())

    def quarters(self):
        """The median of each quarter of the run, by server."""
        return {server.name: _quarters(samples) for server, samples in self._samples.items()}

    def problems(self):
        """The first quarter is left out: it is when threads start and buffers are first touched."""
        growth = {name: quarters[3] - quarters[1] for name, quarters in self.quarters().items()}
        return [f"{name} grew by {mib:.0f} MiB" for name, mib in growth.items() if mib > MAX_GROWTH_MIB]


def _quarters(samples):
    size = len(samples)
    return [median(samples[size * index // 4 : -(-size * (index + 1) // 4)]) for index in range(4)]
