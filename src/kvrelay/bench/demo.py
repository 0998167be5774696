"""Asks two servers the same question about a long document: the first computes it, the second replays it."""

from importlib.resources import files
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.bench.cluster import Cluster
from kvrelay.bench.model_shape import ModelShape
from kvrelay.bench.output import Steps, progress
from kvrelay.checkpoint.files import resolve_model
from kvrelay.errors import KvRelayError

QUESTION = "According to the handbook, how often is the lens cleaned?"
CACHE_TOKENS = 4096
"""Enough for the document, and little enough that two servers fit on any device."""
MAX_ANSWER_TOKENS = 48


def run_demo(model: str, store: str, engine: str, **settings: Any) -> None:
    with progress(6) as steps:
        steps.begin(f"fetching {model}")
        resolve_model(model)
        with Cluster() as cluster:
            steps.begin(f"starting a {store} pool and two {engine} servers")
            a, b = _start_servers(cluster, model, store, engine, settings)
            cold, replayed = _ask_both(a, b, steps)
            steps.begin("cleaning up")
    _show(cold, replayed)


def _start_servers(
    cluster: Cluster, model: str, store: str, engine: str, settings: dict[str, Any]
) -> list[ServerClient]:
    cache_bytes = ModelShape.read(model, "float32").pool_bytes(CACHE_TOKENS)
    pool = cluster.start_pool(store, cache_bytes)
    if engine == "vllm":
        cluster.environment["VLLM_NO_USAGE_STATS"] = "1"
        flags = _vllm_flags(cache_bytes, settings["dtype"])
        servers = [cluster.start_vllm(f"server {name}", model, pool, *flags) for name in "AB"]
    else:
        settings = {"kv_cache_config": {"max_tokens": CACHE_TOKENS}, **pool, **settings}
        servers = [cluster.start_server(f"server {name}", model, **settings) for name in "AB"]
    for server in servers:
        # A first request pays for one-time set-up. Its salt keeps it from sharing blocks with the timed ones.
        _ask(server.wait_ready().client, "Hello", max_tokens=2, cache_salt="warm-up")
    return [server.client for server in servers]


def _vllm_flags(cache_bytes: int, dtype: str | None) -> list[str]:
    """vLLM wants its share of a GPU to be free as it starts, even if the cache's size is given."""
    sizes = f"--max-model-len {CACHE_TOKENS} --kv-cache-memory-bytes {cache_bytes} --gpu-memory-utilization 0.1"
    return [*sizes.split(), "--block-size=32", "--enforce-eager", f"--dtype={dtype or 'auto'}"]


def _ask_both(a: ServerClient, b: ServerClient, steps: Steps) -> tuple[TimedReply, TimedReply]:
    document = files(__package__).joinpath("demo_document.txt").read_text(encoding="utf-8")
    prompt = f"{document}\n{QUESTION}"
    steps.begin("asking server A, which has to read the whole document")
    cold = _ask(a, prompt, max_tokens=MAX_ANSWER_TOKENS)
    steps.begin("waiting for A's pages to reach the pool")
    a.wait_for_saves()
    steps.begin("asking server B, which has never seen it")
    replayed = _ask(b, prompt, max_tokens=MAX_ANSWER_TOKENS)
    if not replayed.cached_from("pool"):
        raise KvRelayError("server B found nothing in the pool")
    return cold, replayed


def _ask(server: ServerClient, text: str, **fields: Any) -> TimedReply:
    return server.stream(messages=[{"role": "user", "content": text}], **fields)


def _show(cold: TimedReply, replayed: TimedReply) -> None:
    figures = (Column(heading, justify="right", no_wrap=True) for heading in ("First token", "Cached tokens"))
    table = Table(Column("Server", no_wrap=True), *figures, "Answer", box=box.SIMPLE_HEAD)
    for label, reply in (("A (cold)", cold), ("B (from the pool)", replayed)):
        cached = f"{reply.cached_tokens:,} of {reply.usage['prompt_tokens']:,}"
        table.add_row(label, f"{reply.first_token_s * 1000:,.0f} ms", cached, Text(reply.text.strip()))
    console = Console(highlight=False)
    console.print(f"\nA lighthouse handbook, then: {QUESTION}", table)
    console.print(f"B's first token came {cold.first_token_s / replayed.first_token_s:.1f} times sooner than A's.")
