"""Compare our vLLM connector with vLLM's own for Mooncake: hits, throughput with none, and faults.

Run it with the Python of the vLLM environment that `make test-engines` builds. It runs six servers at once, in 14 GB.
Both connectors have their default settings, and a Mooncake master each. While it runs, vLLM's connector listens on all
interfaces with no authentication, as it always does.
"""

import json
import random
import secrets
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from itertools import count
from operator import add
from pathlib import Path
from statistics import median, quantiles

import httpx
import torch
from safetensors.torch import load_file, save_file

from benchmarks.vllm_servers import BLOCK, VllmServer
from kvrelay.bench.cluster import free_port
from kvrelay.checkpoint.files import resolve_model
from kvrelay.pool.config import MooncakeStoreConfig
from kvrelay.pool.stores.mooncake.client_config import render, wait_for_master
from kvrelay.pool.stores.mooncake.member import Member
from tests.support.models import SMOL
from tests.support.mooncake import Master
from tests.support.waiting import eventually

MAX_WAIT_SECONDS = 2.0
MAX_HIT_COST = 0.5
MIN_THROUGHPUT = 0.98
PARTS = ("hits", "throughput", "weights", "damage", "master", "peer")
_SEGMENT_BYTES = 256 << 20
_FAULT_TOKENS = 8 * BLOCK + 1
_LOGPROB_TOLERANCE = 0.01
_ONCE_SECONDS = 0.3
"""A request that takes no more than this beyond a cold one has not waited."""
_PAUSE_SECONDS = 1.5
"""Between the requests of a fault, so that the last comes after a circuit breaker's first rest."""
_SPIN_SECONDS = 1.1
"""A vLLM worker spins for a second after its last step, which would take a core from the server that is timed next."""
_BATCH, _INPUT_TOKENS, _OUTPUT_TOKENS = 4, 128, 8
_seeds = count()


def add_options(parser):
    parser.add_argument("--model", default=SMOL, help="a dense model in one safetensors file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--hit-tokens", type=int, default=2048)
    parser.add_argument("--hit-repeats", type=int, default=15)
    parser.add_argument("--throughput-seconds", type=float, default=100)
    parser.add_argument("--patience", type=float, default=35, help="seconds to wait for an answer during a fault")
    parser.add_argument("--their-policy", choices=("fail", "recompute"), default="fail", help="vLLM's default is fail")


def new_prompt(length):
    return random.Random(next(_seeds)).choices(range(100, 40_000), k=length)


class Side:
    """One connector: a pool, two servers on it, and later an `other` whose weights differ."""

    def __init__(self, name, model, folder, stack, options):
        self.name, self._folder, self._stack, self._policy = name, folder / name, stack, options.their_policy
        self._folder.mkdir()
        self.master = Master(self._folder)
        stack.callback(self.master.stop)
        self.master.start()
        # Ours would read the memory of a peer on this host directly, even a frozen one's. The second uses TCP instead.
        self.first, self.second = self.start(model), self.start(model, direct_reads=False)
        self.other = None
        config = MooncakeStoreConfig(pool=str(self.master.pool), segment_size=0)
        client = render(config, wait_for_master(config), inherit=False)
        self._member = Member(client.model_copy(update={"local_buffer_size": 64 << 20}))
        stack.callback(self._member.close, in_use=True)

    def publish(self, server, length):
        """A new prompt, and the keys of its pages once `server` has put them all into the pool."""
        prompt, before = new_prompt(length), self._keys()
        assert not (error := server.ask(prompt).error), error

        def new_keys():
            keys = sorted(self._keys() - before)
            return len(keys) >= length // BLOCK and set(self._member.store.batch_is_exist(keys)) == {1} and keys

        keys = eventually(new_keys, 30, lambda: time.sleep(0.05))
        server.ask(new_prompt(1))  # a step, after which the connector lets go of the blocks that it saved
        return prompt, keys

    def damage(self, key):
        """The middle of a page gets other values, as when a write that had timed out lands late."""
        page = bytearray(self._member.store.get(key))
        third = len(page) // 12 * 4
        page[third : 2 * third] = b"\x41" * third
        assert self._member.store.remove(key, True) == 0 and self._member.store.put(key, bytes(page)) == 0

    def empty(self):
        self._member.store.remove_all(True)

    def wait_until_sharing(self):
        """After a fault, and once before the first, so that no connection is timed as it is made."""

        def shares():
            pairs = ((self.first, self.second), (self.second, self.first))
            return all(self._passes_a_block(writer, reader) for writer, reader in pairs)

        eventually(shares, 90)

    def _passes_a_block(self, writer, reader):
        prompt = new_prompt(BLOCK + 1)
        writer.ask(prompt, patience=10)
        time.sleep(0.3)
        return reader.ask(prompt, patience=10).cached == BLOCK

    def _keys(self):
        url = f"http://127.0.0.1:{self.master.manifest['metrics_port']}/get_all_keys"
        return {key for key in httpx.get(url, trust_env=False).text.split() if len(key) > 64}  # a page's has a hash

    def start(self, model, **ours):
        if self.name == "kvrelay":
            extra = {"pool": f"file://{self.master.pool}", "segment_size": _SEGMENT_BYTES, **ours}
            connector, variables = {"kv_connector": "KvRelayConnector"}, {}
        else:
            extra = {"lookup_rpc_port": free_port()}
            connector = {"kv_connector": "MooncakeStoreConnector", "kv_load_failure_policy": self._policy}
            variables = {"MOONCAKE_CONFIG_PATH": str(self._their_config())}
        connector |= {"kv_role": "kv_both", "kv_connector_extra_config": extra}
        server = VllmServer(model, self._folder, connector, variables)
        self._stack.callback(server.kill)
        return server

    def _their_config(self):
        names = {key: self.master.manifest[key] for key in ("master_server_address", "metadata_server", "protocol")}
        path = self._folder / "mooncake.json"
        if not path.exists():
            path.write_text(json.dumps(names | {"global_segment_size": _SEGMENT_BYTES, "local_buffer_size": 64 << 20}))
        return path


class Report:
    def __init__(self):
        self.rows, self.targets = [], {}

    def add(self, *cells):
        self.rows.append(cells)
        print(*cells, sep=" | ", file=sys.stderr, flush=True)

    @contextmanager
    def attempt(self, name):
        """One part that fails does not cost the others."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.targets[f"measuring {name}"] = False

    def show(self):
        print("\n| | kvrelay's connector | vLLM's Mooncake connector |\n|---|---|---|")
        print(*(f"| {' | '.join(cells)} |" for cells in self.rows), "", sep="\n")
        print(*(f"{'met' if is_met else 'MISSED':7}{name}" for name, is_met in self.targets.items()), sep="\n")


def measure_hits(sides, report, options):
    """All but the prompt's last token hit, so that little computing blurs the difference."""
    ours, theirs = sides
    ways = {"direct": (ours, ours.second, ours.first), "tcp": (ours, ours.first, ours.second)}
    ways["theirs"] = (theirs, theirs.first, theirs.second)
    tokens = options.hit_tokens // BLOCK * BLOCK
    prompts = {name: side.publish(writer, tokens + 1)[0] for name, (side, writer, _) in ways.items()}
    local, beyond, short = ({name: [] for name in ways} for _ in range(3))
    for _ in range(options.hit_repeats):
        for name, (_, _, reader) in ways.items():
            time.sleep(_SPIN_SECONDS)
            reader.forget()
            far, near = reader.ask(prompts[name]), reader.ask(prompts[name])
            assert near.cached == tokens, (name, near)
            short[name].append(far.cached != tokens)
            local[name].append(1000 * near.seconds)
            beyond[name].append(1000 * (far.seconds - near.seconds))
    cost = {name: median(values) for name, values in beyond.items()}

    def cell(name):
        low, _, high = quantiles(beyond[name], n=4)
        fastest = min(map(add, beyond[name], local[name])) - min(local[name])
        partial = f"; {sum(short[name])} were not whole hits" if any(short[name]) else ""
        return f"{cost[name]:.0f} ms (quartiles {low:.0f} and {high:.0f}; fastest {fastest:.0f}){partial}"

    report.add(f"A local hit of {tokens} tokens", *(f"{median(local[name]):.0f} ms" for name in ("direct", "theirs")))
    ratios = {name: f", {cost[name] / cost['theirs']:.2f} of theirs" for name in ways}
    report.add("What a hit from another server costs beyond it", cell("direct") + ratios["direct"], cell("theirs"))
    report.add("The same with our direct reads off, as between hosts", cell("tcp") + ratios["tcp"], "the same")
    is_met = cost["direct"] <= MAX_HIT_COST * cost["theirs"] and not any(short["direct"])
    report.targets[f"a hit from another server costs at most {MAX_HIT_COST} of theirs"] = is_met


def measure_throughput(ours, plain, report, options):
    """Short rounds in a turning order, with two servers of each kind, since processes differ as well as moments."""
    servers, deadline = (
        [plain[0], ours.first, ours.second, plain[1]],
        time.monotonic() + options.throughput_seconds,
    )
    speeds, controls, cpu = [], [], dict.fromkeys(servers, 0.0)
    for turn in count(-1):  # the first only warms up
        prompts, seconds = [new_prompt(_INPUT_TOKENS) for _ in range(_BATCH)], {}
        for server in servers[turn % 4 :] + servers[: turn % 4]:
            salt = secrets.token_hex()
            before, reply = server.cpu_seconds(), server.ask(prompts, _OUTPUT_TOKENS, cache_salt=salt)
            assert (reply.error, reply.cached) == (None, 0), reply
            seconds[server] = reply.seconds
            cpu[server] += (server.cpu_seconds() - before) * (turn >= 0)
        if turn >= 0:
            speeds.append(sum(map(seconds.get, plain)) / sum(map(seconds.get, servers[1:3])))
            controls.append(seconds[plain[0]] / seconds[plain[1]])
        if turn >= 3 and time.monotonic() > deadline:
            break
    cpu_ratio = sum(map(cpu.get, servers[1:3])) / sum(map(cpu.get, plain))
    report.add(f"Throughput with no hits, over no connector's ({len(speeds)} rounds)", interval(speeds), "not measured")
    report.add("The same between two servers with no connector", interval(controls), "")
    report.add("CPU time for that work, over no connector's", f"{cpu_ratio:.3f}", "not measured")
    report.targets[f"throughput with no hits is at least {MIN_THROUGHPUT} of no connector's"] = (
        median(speeds) >= MIN_THROUGHPUT
    )


def interval(values):
    """The median, and its 95% interval by the bootstrap."""
    rng = random.Random(0)
    cuts = quantiles([median(rng.choices(values, k=len(values))) for _ in range(2000)], n=40)
    return f"{median(values):.3f} (95% within {cuts[0]:.3f} and {cuts[-1]:.3f})"


def expect(reader, prompt):
    """With a new salt nothing can hit, so this is the reader's own answer, and the time that computing takes."""
    cold = reader.ask(prompt, 4, logprobs=0, cache_salt=secrets.token_hex())
    assert (cold.error, cold.cached) == (None, 0), cold
    return prompt, cold


def ask_each(reader, cases, patience):
    """A description of the answers, and whether all were right, with no wait but one of a bounded length."""
    words, waits = [], []
    for prompt, cold in cases:
        time.sleep(_PAUSE_SECONDS if waits else 0)
        reply = reader.ask(prompt, len(cold.tokens), patience, logprobs=0)
        waits.append(max(0, reply.seconds - cold.seconds))
        error = max((abs(a - b) for a, b in zip(reply.logprobs, cold.logprobs, strict=False)), default=0)
        is_right = reply.tokens == cold.tokens and error < _LOGPROB_TOLERANCE
        verdict = "right" if is_right else "WRONG logprobs" if reply.tokens == cold.tokens else "WRONG tokens"
        words.append(reply.error or f"{verdict}, {reply.cached} cached")
        words[-1] += f", waited {waits[-1]:.1f} s" * (reply.seconds < patience)
        if reply.seconds > patience / 4:  # another such wait would only make the run long
            break
    is_prompt = max(waits) <= MAX_WAIT_SECONDS and sum(wait > _ONCE_SECONDS for wait in waits) <= 1
    return "; then ".join(words), is_prompt and all(each.startswith("right") for each in words)


def pooled_cases(side, number):
    return [expect(side.second, side.publish(side.first, _FAULT_TOKENS)[0]) for _ in range(number)]


def other_weights(side, patience):
    prompt, _ = side.publish(side.first, _FAULT_TOKENS)
    return ask_each(side.other, [expect(side.other, prompt)], patience)


def damaged_page(side, patience):
    prompt, keys = side.publish(side.first, _FAULT_TOKENS)
    side.damage(keys[0])
    return ask_each(side.second, [expect(side.second, prompt)], patience)


def frozen_master(side, patience):
    cases = pooled_cases(side, 3)
    side.master.freeze()
    try:
        return ask_each(side.second, cases, patience)
    finally:
        side.master.thaw()


def frozen_peer(side, patience):
    cases = pooled_cases(side, 3)
    side.first.send(signal.SIGSTOP)
    try:
        return ask_each(side.second, cases, patience)
    finally:
        side.first.send(signal.SIGCONT)


def killed_peer(side, patience):
    cases = pooled_cases(side, 3)
    side.first.kill()
    return ask_each(side.second, cases, patience)


FAULTS = (
    ("weights", "Other weights in a folder of the same name", other_weights),
    ("damage", "A damaged page", damaged_page),
    ("master", "A frozen master", frozen_master),
    ("peer", "A frozen peer", frozen_peer),
    ("peer", "A killed peer", killed_peer),
)


def compare_fault(sides, title, fault, report, patience):
    outcomes = dict.fromkeys(sides, ("could not be run", False))
    for side in sides:
        with report.attempt(f"{title.lower()}, with {side.name}'s connector"):
            side.wait_until_sharing()
            side.empty()
            outcomes[side] = fault(side, patience)
    (our_words, is_met), (their_words, _) = outcomes.values()
    report.add(title, our_words, their_words)
    report.targets[f"{title.lower()}: right, after one wait of {MAX_WAIT_SECONDS:g} s at most"] = is_met


def save_other_weights(model, folder):
    """As after a fine-tuning, which leaves the name and the config as they were."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name in (name for name in weights if ".self_attn." in name):
        weights[name] = weights[name] + 0.1 * weights[name].std() * torch.randn_like(weights[name])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def start_plain(model, folder, stack):
    server = VllmServer(model, folder)
    stack.callback(server.kill)
    return server


def main(options, stack):
    began, report, parts = time.monotonic(), Report(), set(options.parts)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    model, names = resolve_model(options.model), ("kvrelay", "vllm")[: 1 if parts == {"throughput"} else 2]
    save_other_weights(model, other_model := folder / model.name)
    sides = [Side(name, model, folder, stack, options) for name in names]
    plain = [start_plain(model, folder, stack) for _ in range(2) if "throughput" in parts]
    for server in (*plain, *(server for side in sides for server in (side.first, side.second))):
        server.wait_ready()
    for side in sides:
        side.wait_until_sharing()
    print(f"ready after {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    if "hits" in parts:
        with report.attempt("the cost of a hit"):
            measure_hits(sides, report, options)
    if plain:
        with report.attempt("throughput"):
            measure_throughput(sides[0], plain, report, options)
    for server in plain:
        server.kill()
    for side in sides if "weights" in parts else ():
        side.other = side.start(other_model)
    for other in filter(None, (side.other for side in sides)):
        other.wait_ready()
    for part, title, fault in FAULTS:
        if part in parts:
            compare_fault(sides, title, fault, report, options.patience)
    report.show()
    print(f"\n{options.model} in float32, on one thread a server; {time.monotonic() - began:.0f} s in all")
    if not all(report.targets.values()):
        sys.exit(1)
