"""`kvrelay plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from kvrelay.cli import bench_options as shared
from kvrelay.cli.bench_output import save
from kvrelay.cli.options import Config, Dtype, Model, StoreKind

if TYPE_CHECKING:
    from kvrelay.bench.plan.report import Report

DEFAULT_CACHE_TOKENS = 131072
MAX_SIZES = 64


def plan(
    trace: shared.Trace,
    model: Model,
    servers: shared.NumServers = None,
    cache_tokens: Annotated[
        int | None, Option(min=0, help=f"Each server's cache. By default, the config's, or {DEFAULT_CACHE_TOKENS}.")
    ] = None,
    sizes: Annotated[
        str | None, Option(help="Of the whole pool, such as 64GiB,1TiB. By default, up to one that holds the trace.")
    ] = None,
    store: Annotated[StoreKind, Option(case_sensitive=False, help="The kind of pool.")] = StoreKind.FOLDER,
    dtype: Dtype = None,
    config: Config = None,
    limit: shared.Limit = None,
    tokens_per_id: shared.TokensPerId = 512,
    max_output_tokens: shared.MaxOutputTokens = None,
    json: shared.Json = None,
    plot: shared.Plot = None,
) -> None:
    """Predict a trace's hit rate for each size of pool, from the model's config alone."""
    from kvrelay.bench.load.trace_file import Excerpt
    from kvrelay.bench.plan.report import print_report
    from kvrelay.bench.plan.run import Deployment, run_plan
    from kvrelay.config.load import load_settings

    pool_sizes = [] if sizes is None else _parse_sizes(sizes)
    settings = load_settings(model, config, dtype=dtype)
    if cache_tokens is None:
        cache_tokens = settings.kv_cache_config.max_tokens or DEFAULT_CACHE_TOKENS
    deployment = Deployment(servers=servers or shared.DEFAULT_SERVERS, cache_tokens=cache_tokens, store=store.value)
    excerpt = Excerpt(limit=limit, tokens_per_id=tokens_per_id, max_output_tokens=max_output_tokens)
    report = run_plan(trace, excerpt, settings, deployment, pool_sizes)
    print_report(report)
    save(report, json, plot, _save_plot)


def _parse_sizes(text: str) -> list[int]:
    from kvrelay.system.sizes import parse_size

    words = [word.strip() for word in text.split(",") if word.strip()]
    if not 1 <= len(words) <= MAX_SIZES:
        raise BadParameter(f"give 1 to {MAX_SIZES} sizes, with commas between", param_hint="--sizes")
    if any(word.isdecimal() and 0 < int(word) < 1000 for word in words):  # as in 1,024GiB or 64,128GiB
        raise BadParameter("give each size its own unit, and no comma inside it", param_hint="--sizes")
    try:
        return [parse_size(word) for word in words]
    except ValueError as error:
        raise BadParameter(str(error), param_hint="--sizes") from None


def _save_plot(report: "Report", path: Path) -> None:
    from kvrelay.bench.plan.plot import save_plot  # matplotlib takes a second to import

    save_plot(report, path)
