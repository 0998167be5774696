"""`kvrelay bench`: a command for each benchmark, and the options that they share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option, Typer

from kvrelay.bench.load.mixes import MIXES
from kvrelay.cli import options
from kvrelay.cli.options import DEFAULT_SERVERS, SMALL_MODEL, StoreKind, finite
from kvrelay.system.signals import interrupt_on_signals

if TYPE_CHECKING:
    from kvrelay.bench.output import AnyReport
    from kvrelay.bench.target import TargetOptions

MAX_CONCURRENCY = 1024
MIN_LENGTH = 64
DEFAULT_WAVES = 4
CLOSED_LOOP_CONCURRENCY = 4
PACED_CONCURRENCY = 256
MIN_DEFAULT_REQUESTS = 24

CONCURRENCY = Option(min=1, max=MAX_CONCURRENCY, help="The most requests in flight.")
OutputTokens = Annotated[int, Option(min=1, help="The length of each reply.")]
Repeats = Annotated[int, Option(min=1, help="Timed runs of each kind, after one to warm up.")]
ComputeFloors = Annotated[bool, Option("--compute-floors", help="Also measure what the hardware allows.")]

Command = Callable[..., None]
_OF_THE_POOL = ("store", "segment_size", "direct_reads")

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Run a benchmark.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Bench:
    """Each field is an option of every benchmark."""

    model: options.Model = SMALL_MODEL
    dtype: options.Dtype = None
    kv_cache_dtype: options.KvCacheDtype = None
    device: options.Device = None
    load_format: options.LoadFormat = None
    config: options.Config = None
    server: Annotated[
        list[str] | None, Option(metavar="URL", help="Measure this running server, and start none. Repeatable.")
    ] = None
    store: options.Store = StoreKind.FOLDER
    segment_size: Annotated[
        str | None, Option(metavar="SIZE", help="The whole pool's size. By default, enough for the run.")
    ] = None
    cache_tokens: Annotated[
        int | None, Option(min=1, help="Each server's cache. By default, sized for the workload.")
    ] = None
    direct_reads: Annotated[
        bool, Option(help="Read a Mooncake segment on this host directly, and not through TCP.")
    ] = True
    seed: Annotated[int, Option(min=0, help="Of the random prompts.")] = 0
    json: options.Json = None
    plot: options.Plot = None

    @property
    def target(self) -> "TargetOptions":
        from kvrelay.bench.target import TargetOptions

        return TargetOptions(
            model=self.model,
            config=self.config,
            overrides={
                "dtype": self.dtype,
                "kv_cache_dtype": self.kv_cache_dtype,
                "device": self.device,
                "load_format": self.load_format,
            },
            urls=list(self.server or ()),
            store=self.store.value,
            segment_size=self.segment_size,
            cache_tokens=self.cache_tokens,
            direct_reads=self.direct_reads,
            seed=self.seed,
        )

    def show(self, report: "AnyReport") -> None:
        from kvrelay.bench.output import show

        show(report, self.json, self.plot)

    def count_servers(self, asked: int | None) -> int:
        if self.server and asked:
            raise BadParameter("it starts servers, so it cannot go with --server", param_hint="--servers")
        return len(self.server or ()) or asked or DEFAULT_SERVERS

    def require_a_pair(self) -> None:
        if self.server and len(self.server) != 2:
            raise BadParameter("give it exactly twice", param_hint="--server")


def benchmark(*, model: str = SMALL_MODEL, has_pool: bool = True) -> Callable[[Command], Command]:
    """Adds a command, with the fields of `Bench` as further options. It receives them as its first argument."""
    shared = dict(inspect.signature(Bench).parameters)
    shared["model"] = shared["model"].replace(default=model)
    shared = {name: option for name, option in shared.items() if has_pool or name not in _OF_THE_POOL}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            interrupt_on_signals()
            bench = Bench(**{name: given.pop(name) for name in shared})
            command(bench, **given)

        _, *own = inspect.signature(command).parameters.values()
        run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
        return app.command()(run)

    return decorate


@benchmark()
def reuse(
    bench: Bench,
    lengths: Annotated[str, Option(help="Prompt lengths in tokens, with commas between.")] = "512,2048",
    new_tokens: Annotated[
        str | None, Option(help="Also time each length as a pooled prefix with this many new tokens, such as 16,512.")
    ] = None,
    concurrency: Annotated[
        int, Option(min=1, max=MAX_CONCURRENCY, help="Also time this many hits at once, at the shortest length.")
    ] = 1,
    pause: Annotated[float, Option(min=0, max=600, callback=finite, help="Seconds between a save and its hit.")] = 0,
    repeats: Repeats = 3,
    compute_floors: ComputeFloors = False,
) -> None:
    """Time the first token cold, on a local hit, and on a hit from another server."""
    bench.require_a_pair()
    prompt_lengths = _parse_counts(lengths, MIN_LENGTH, "--lengths")
    new_counts = [] if new_tokens is None else _parse_counts(new_tokens, 1, "--new-tokens")
    from kvrelay.bench.reuse import run_reuse
    from kvrelay.bench.reuse_turns import plan_turns

    turns = plan_turns(prompt_lengths, new_counts, concurrency)
    bench.show(run_reuse(bench.target, prompt_lengths, turns, repeats, pause, compute_floors))


def _parse_counts(text: str, least: int, option: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) >= least for word in words):
        raise BadParameter(f"write numbers of at least {least}, such as 512,2048", param_hint=option)
    return sorted(set(map(int, words)))


@benchmark()
def throughput(
    bench: Bench,
    requests: Annotated[int | None, Option(min=1, help=f"By default, {DEFAULT_WAVES} times the concurrency.")] = None,
    input_tokens: Annotated[int, Option(min=1, help="The length of each prompt.")] = 2048,
    output_tokens: OutputTokens = 128,
    concurrency: Annotated[int, CONCURRENCY] = 64,
    decode_input_tokens: Annotated[
        int | None, Option(min=1, help="The prompts' length when the decode step is timed. By default, the same.")
    ] = None,
    mix: Annotated[
        str, Option(help=f"How tokens are chosen: {', '.join(MIXES)}. With --decode-batches, several, or all.")
    ] = "greedy",
    decode_batches: Annotated[
        str | None, Option(help="Time only the decode step, on one server, at these batch sizes, such as 1,64.")
    ] = None,
    compute_floors: ComputeFloors = False,
    floors_for: Annotated[
        Path | None, Option(metavar="FILE", help="Only add the floors to the JSON of a run with --decode-batches.")
    ] = None,
) -> None:
    """Compare a server with a pool and one without, on prompts that never hit. Or time the decode step alone."""
    mixes = _parse_mixes(mix)
    from kvrelay.bench.load.decode import Decoding, add_floors, read_report, run_decode

    if floors_for:
        return bench.show(add_floors(bench.target, read_report(floors_for)))
    if decode_batches is not None:
        batches = _parse_counts(decode_batches, 1, "--decode-batches")
        if batches[-1] > MAX_CONCURRENCY or len(bench.server or ()) > 1:
            message = f"it takes batches of up to {MAX_CONCURRENCY}, and at most one --server"
            raise BadParameter(message, param_hint="--decode-batches")
        length = decode_input_tokens or input_tokens
        decoding = Decoding(batches=batches, mixes=mixes, input_tokens=length, output_tokens=output_tokens)
        bench.show(report := run_decode(bench.target, decoding))  # now, since the floors take a while
        return bench.show(add_floors(bench.target, report)) if compute_floors else None
    if len(mixes) > 1:
        raise BadParameter("several mixes need --decode-batches", param_hint="--mix")
    from kvrelay.bench.load.throughput import Throughput, run_throughput

    load = Throughput(
        requests=requests or DEFAULT_WAVES * concurrency,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        decode_input_tokens=decode_input_tokens or input_tokens,
        mix=mixes[0],
    )
    return bench.show(run_throughput(bench.target, load, compute_floors))


def _parse_mixes(text: str) -> list[str]:
    words = MIXES if text == "all" else text.replace(",", " ").split()
    if not words or not set(words) <= set(MIXES):
        raise BadParameter(f"choose among {', '.join(MIXES)}, or write all", param_hint="--mix")
    return [mix for mix in MIXES if mix in words]


class Order(StrEnum):
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"


@benchmark()
def multiturn(
    bench: Bench,
    conversations: Annotated[int, Option(min=1)] = 8,
    first_tokens: Annotated[int, Option(min=1, help="The length of a conversation's opening prompt.")] = 1024,
    turns: Annotated[int, Option(min=1, help="Follow-ups, after the opening request.")] = 4,
    input_tokens: Annotated[int, Option(min=1, help="The new tokens of each follow-up.")] = 256,
    output_tokens: OutputTokens = 32,
    concurrency: Annotated[int, CONCURRENCY] = 4,
    order: Annotated[
        Order, Option(case_sensitive=False, help="Which waiting conversation is next.")
    ] = Order.ROUND_ROBIN,
    servers: options.NumServers = None,
    baseline: Annotated[bool, Option(help="Also run without the pool.")] = True,
    policies: Annotated[
        bool, Option("--policies", help="Compare the reuse policies, on one server with no pool.")
    ] = False,
    restart: Annotated[
        bool, Option("--restart", help="Replace the servers halfway, and measure the turns after that.")
    ] = False,
    sticky: Annotated[bool, Option("--sticky", help="With --server, keep each conversation on one server.")] = False,
) -> None:
    """Compare conversations with no pool, sticky or not, and with a pool."""
    if restart and bench.server:
        raise BadParameter("it cannot restart servers that it did not start", param_hint="--restart")
    if sticky and not bench.server:
        raise BadParameter("it needs --server, without which one run is sticky anyway", param_hint="--sticky")
    if policies and (bench.server or servers):
        raise BadParameter(
            "it starts one server for each policy, so drop --server and --servers", param_hint="--policies"
        )
    num_servers = 1 if policies else bench.count_servers(servers)
    from kvrelay.bench.load.multiturn import Multiturn, Setup, policy_setups, pool_setups, run_multiturn

    load = Multiturn(
        conversations=conversations,
        first_tokens=first_tokens,
        turns=turns,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=min(concurrency, conversations),
        order=order.value,
        servers=num_servers,
        restart=restart,
    )
    setups = policy_setups() if policies else pool_setups(num_servers, baseline=baseline)
    if bench.server:
        setups = [Setup([], {"the servers": "sticky" if sticky else "alternating"})]
    bench.show(run_multiturn(bench.target, load, setups))


@benchmark()
def trace(
    bench: Bench,
    trace: options.Trace,
    limit: options.Limit = None,
    tokens_per_id: options.TokensPerId = 512,
    max_output_tokens: options.MaxOutputTokens = None,
    rate_scale: Annotated[
        float | None,
        Option(
            min=0.001, callback=finite, help="Follow the timestamps, this many times as fast. By default, ignore them."
        ),
    ] = None,
    concurrency: Annotated[int | None, CONCURRENCY] = None,
    servers: options.NumServers = None,
) -> None:
    """Replay a trace on servers that take turns, and compare the hit rate with the ideal."""
    num_servers = bench.count_servers(servers)
    from kvrelay.bench.load.trace import Replay, run_trace

    replay = Replay(
        limit=limit,
        tokens_per_id=tokens_per_id,
        max_output_tokens=max_output_tokens,
        rate_scale=rate_scale,
        concurrency=concurrency or (PACED_CONCURRENCY if rate_scale else CLOSED_LOOP_CONCURRENCY),
        servers=num_servers,
    )
    bench.show(run_trace(bench.target, trace, replay))


@benchmark(has_pool=False)
def disaggregated(
    bench: Bench,
    requests: Annotated[int, Option(min=1, help="How many long prompts are sent.")] = 16,
    input_tokens: Annotated[int, Option(min=1, help="The length of each.")] = 2048,
    concurrency: Annotated[int, Option(min=1, max=MAX_CONCURRENCY, help="The most of them in flight.")] = 2,
    rate: Annotated[
        float | None, Option(min=0.001, callback=finite, help="How many a second. By default, as there is room.")
    ] = None,
    streams: Annotated[int, Option(min=1, max=MAX_CONCURRENCY, help="The streams that run meanwhile.")] = 8,
    stream_tokens: Annotated[int, Option(min=2, help="The length at which a stream is replaced.")] = 512,
) -> None:
    """Compare the token gaps of streams while long prompts arrive, aggregated and disaggregated."""
    from kvrelay.bench.load.disaggregated import Interference, run_disaggregated

    load = Interference(
        requests=requests,
        input_tokens=input_tokens,
        concurrency=concurrency,
        rate=rate,
        streams=streams,
        stream_tokens=stream_tokens,
    )
    bench.show(run_disaggregated(bench.target, load))


@benchmark(has_pool=False)
def speculation(
    bench: Bench,
    draft: Annotated[str | None, Option(metavar="PATH", help="An EAGLE-3 head: a folder, or a hub name.")] = None,
    mtp: Annotated[bool, Option("--mtp", help="Draft with multi-token prediction layers instead.")] = False,
    max_draft_len: Annotated[int | None, Option(help="The tokens drafted at each step. By default, 3.")] = None,
    concurrency: Annotated[int, CONCURRENCY] = 1,
    requests: Annotated[
        int | None, Option(min=1, help=f"By default, twice the concurrency, and at least {MIN_DEFAULT_REQUESTS}.")
    ] = None,
    output_tokens: Annotated[int, Option(min=1, help="The most tokens in a reply.")] = 128,
) -> None:
    """Compare a server that drafts tokens with one that does not, on chats."""
    kind = "MTP" if mtp else "Eagle3" if draft else None
    asked = {"decoding_type": kind, "speculative_model": draft, "max_draft_len": max_draft_len}
    section = {key: value for key, value in asked.items() if value is not None}
    if section and bench.server:
        raise BadParameter(
            "a running server drafts as it was set up to, so drop the draft options", param_hint="--server"
        )
    from kvrelay.bench.load.speculation import Chats, run_speculation

    target = replace(bench.target, overrides=bench.target.overrides | {"speculative_config": section or None})
    num_requests = requests or max(MIN_DEFAULT_REQUESTS, 2 * concurrency)
    load = Chats(requests=num_requests, output_tokens=output_tokens, concurrency=concurrency)
    bench.show(run_speculation(target, load))


@benchmark(model="HuggingFaceTB/SmolVLM-256M-Instruct")
def image(
    bench: Bench,
    pixels: Annotated[int, Option(min=16, max=4096, help="The side of the square picture.")] = 512,
    repeats: Repeats = 3,
) -> None:
    """Time the first token of a prompt with a picture, cold and on a hit from another server."""
    bench.require_a_pair()
    from kvrelay.bench.image import run_image

    bench.show(run_image(bench.target, pixels, repeats))
