"""Time hits on both stores, with KV in bfloat16 and in FP8, in one run.

There is one server for each, so that all four fit on one GPU. It computes a prefix, and forgets it before each hit.
"""

from functools import partial
from statistics import median

import numpy as np

from kvrelay.bench import hardware
from kvrelay.bench.cluster import Cluster
from kvrelay.bench.prompts import Prompts
from kvrelay.bench.reuse_trials import MAX_STREAM_TOKENS, SHORT_PROMPT_TOKENS, Disturbance, stream_beside_hit
from kvrelay.bench.reuse_turns import DEFAULT_NEW_TOKENS, Turn, TurnRow, Turns
from kvrelay.system.sizes import parse_size

STORES = ("folder", "mooncake")
AT_ONCE = 8


def add_options(parser):
    parser.add_argument("--model", default="examples/qwen3-8b-shape")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=32768, help="Of the long prefix. The short one has a quarter.")
    parser.add_argument("--segment-size", default="24GiB", help="Of each pool. With FP8, a third of it.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pause", type=float, default=3, help="Seconds for a folder's new files to be pinned.")


def start(cluster, options, store, kv):
    size, cache_tokens = parse_size(options.segment_size), options.tokens * 9 // 4
    pool = cluster.start_pool(store, size // 3 if kv == "fp8" else size)
    settings = {"dtype": "bfloat16", "device": options.device, "load_format": "dummy", "max_batch_size": AT_ONCE}
    cache = {"max_tokens": cache_tokens, "dtype": kv}
    return cluster.start_server(f"{store}, {kv}", options.model, kv_cache_config=cache, **settings, **pool)


def time_turn(turns, turn, client, options):
    _warm_up, *trials = (turns.run(turn) for _ in range(1 + options.repeats))
    size = turn.concurrency * turn.pooled_tokens * client.engine["kv_bytes_per_token"]
    row = TurnRow.of(turn, trials, hardware.copy_floor_s(size, hardware.pick_device(options.device)))
    times = sorted(round(1000 * trial.remote_hit_s) for trial in trials)
    print(
        f"  {turn}: {1000 * row.remote_hit_s:.1f} ms {times},",
        f"{row.remote_hit_over_copy_floor:.2f} of the floor ({1000 * row.copy_floor_s:.1f} ms),",
        f"{row.remote_hit_over_local_hit:.2f} of a local hit ({1000 * row.local_hit_s:.1f} ms);",
        f"{row.remote_cached_tokens} tokens from the pool",
        flush=True,
    )
    return row.remote_hit_s


def time_stream(client, prompts, options):
    prefix, context = prompts.tokens(options.tokens, "beside"), prompts.tokens(SHORT_PROMPT_TOKENS, "stream")
    stream, seen = prompts.fields(client, context, MAX_STREAM_TOKENS), {"pool": [], "device": []}
    for number in range(1 + options.repeats):
        client.wait_for_saves()
        client.reset_cache()
        for source, gaps in seen.items():
            prompt = np.append(prefix, prompts.tokens(DEFAULT_NEW_TOKENS, source, number))
            replies = stream_beside_hit(client, stream, partial(client.stream, **prompts.fields(client, prompt, 1)))
            if number and replies[1].cached_from(source) >= options.tokens and (each := Disturbance.of(*replies)):
                gaps.append(each)
    for source, gaps in seen.items():
        mean, worst = (1000 * median(getattr(each, name) for each in gaps) for name in ("mean_gap_s", "worst_gap_s"))
        print(f"  a stream beside {len(gaps)} {source} hits: mean gap {mean:.1f} ms, worst {worst:.1f} ms", flush=True)


def main(options, stack):
    cluster, long, short = stack.enter_context(Cluster()), options.tokens, options.tokens // 4
    servers = {(store, kv): start(cluster, options, store, kv) for store in STORES for kv in ("auto", "fp8")}
    clients = {way: server.wait_ready().client for way, server in servers.items()}
    first = Turn(long, DEFAULT_NEW_TOKENS)
    others = [
        Turn(long, long // 64),
        Turn(long, long // 16),
        *(Turn(short, DEFAULT_NEW_TOKENS, n) for n in (1, AT_ONCE)),
    ]
    for store in STORES:
        plain, fp8 = clients[store, "auto"], clients[store, "fp8"]
        prompts = Prompts(plain.engine["vocab_size"], 0)
        print(store, flush=True)
        turns = Turns(plain, plain, prompts, options.pause, may_reset=True)
        plain_s, *_ = [time_turn(turns, turn, plain, options) for turn in (first, *others)]
        print(f"{store}, with KV in FP8")
        fp8_s = time_turn(Turns(fp8, fp8, prompts, options.pause, may_reset=True), first, fp8, options)
        print(f"  {fp8_s / plain_s:.2f} of the time in bfloat16", flush=True)
    for store in STORES:
        print(store)
        time_stream(clients[store, "auto"], prompts, options)
