"""`kvrelay bench speculation`."""

from dataclasses import replace
from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import show_load_report

MIN_DEFAULT_REQUESTS = 24


@shared.benchmark(has_pool=False)
def bench_speculation(
    bench: shared.Bench,
    draft: Annotated[str | None, Option(metavar="PATH", help="An EAGLE-3 head: a folder, or a hub name.")] = None,
    mtp: Annotated[bool, Option("--mtp", help="Draft with multi-token prediction layers instead.")] = False,
    max_draft_len: Annotated[int | None, Option(help="The tokens drafted at each step. By default, 3.")] = None,
    concurrency: Annotated[int, shared.CONCURRENCY] = 1,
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
    show_load_report(run_speculation(target, load), bench.json, bench.plot)
