"""`kvrelay bench multiturn`."""

from enum import StrEnum
from typing import Annotated

from typer import BadParameter, Context, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report
from kvrelay.cli.options import SMALL_MODEL, Config, Device, Dtype, LoadFormat, Model, Store, StoreKind
from kvrelay.cli.signals import interrupt_on_signals


class Order(StrEnum):
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"


def bench_multiturn(
    context: Context,
    conversations: Annotated[int, Option(min=1)] = 8,
    first_tokens: Annotated[int, Option(min=1, help="The length of a conversation's opening prompt.")] = 1024,
    turns: Annotated[int, Option(min=1, help="Follow-ups, after the opening request.")] = 4,
    input_tokens: Annotated[int, Option(min=1, help="The new tokens of each follow-up.")] = 256,
    output_tokens: shared.OutputTokens = 32,
    concurrency: Annotated[int, shared.CONCURRENCY] = 4,
    order: Annotated[
        Order, Option(case_sensitive=False, help="Which waiting conversation is next.")
    ] = Order.ROUND_ROBIN,
    servers: shared.NumServers = None,
    baseline: Annotated[bool, Option(help="Also run without the pool.")] = True,
    policies: Annotated[
        bool, Option("--policies", help="Compare the reuse policies, on one server with no pool.")
    ] = False,
    model: Model = SMALL_MODEL,
    dtype: Dtype = None,
    device: Device = None,
    load_format: LoadFormat = None,
    config: Config = None,
    server: shared.Urls = None,
    store: Store = StoreKind.FOLDER,
    segment_size: shared.SegmentSize = None,
    cache_tokens: shared.CacheTokens = None,
    direct_reads: shared.DirectReads = True,
    seed: shared.Seed = 0,
    json: shared.Json = None,
    plot: shared.Plot = None,
) -> None:
    """Send conversations round-robin over servers, without and with a pool."""
    if policies and (server or servers):
        raise BadParameter(
            "it starts one server for each policy, so drop --server and --servers", param_hint="--policies"
        )
    num_servers = 1 if policies else shared.count_servers(server, servers)
    interrupt_on_signals()
    from kvrelay.bench.load.conversations import Multiturn
    from kvrelay.bench.load.multiturn import policy_setups, pool_setups, run_multiturn

    load = Multiturn(
        conversations=conversations,
        first_tokens=first_tokens,
        turns=turns,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=min(concurrency, conversations),
        order=order.value,
        servers=num_servers,
    )
    setups = policy_setups() if policies else pool_setups(num_servers, baseline=baseline)
    show_load_report(run_multiturn(shared.target_options(context), load, setups), json, plot)
