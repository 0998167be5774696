"""`kvrelay bench multiturn`."""

from enum import StrEnum
from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report


class Order(StrEnum):
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"


@shared.benchmark()
def bench_multiturn(
    bench: shared.Bench,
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
) -> None:
    """Send conversations round-robin over servers, without and with a pool."""
    if policies and (bench.server or servers):
        raise BadParameter(
            "it starts one server for each policy, so drop --server and --servers", param_hint="--policies"
        )
    num_servers = 1 if policies else bench.count_servers(servers)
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
    show_load_report(run_multiturn(bench.target, load, setups), bench.json, bench.plot)
