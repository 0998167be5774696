"""`kvrelay plan`."""

from typing import Annotated

from typer import BadParameter, Option

from kvrelay.cli import options
from kvrelay.cli.options import StoreKind

DEFAULT_CACHE_TOKENS = 131072
MAX_SIZES = 64


def plan(
    trace: options.Trace,
    model: options.Model,
    servers: options.NumServers = None,
    cache_tokens: Annotated[
        int | None, Option(min=0, help=f"Each server's cache. By default, the config's, or {DEFAULT_CACHE_TOKENS}.")
    ] = None,
    sizes: Annotated[
        str | None, Option(help="Of the whole pool, such as 64GiB,1TiB. By default, up to one that holds the trace.")
    ] = None,
    store: Annotated[StoreKind, Option(case_sensitive=False, help="The kind of pool.")] = StoreKind.FOLDER,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    config: options.Config = None,
    limit: options.Limit = None,
    tokens_per_id: options.TokensPerId = 512,
    max_output_tokens: options.MaxOutputTokens = None,
    json: options.Json = None,
    plot: options.Plot = None,
) -> None:
    """Predict a trace's hit rate for each size of pool, from the model's config alone."""
    from kvrelay.bench.output import show
    from kvrelay.bench.plan import Deployment, run_plan
    from kvrelay.bench.trace_file import Excerpt
    from kvrelay.config.load import load_settings

    pool_sizes = [] if sizes is None else _parse_sizes(sizes)
    settings = load_settings(model, config, dtype=dtype, kv_cache_dtype=kv_cache_dtype)
    if cache_tokens is None:
        cache_tokens = settings.kv_cache_config.max_tokens or DEFAULT_CACHE_TOKENS
    deployment = Deployment(servers=servers or options.DEFAULT_SERVERS, cache_tokens=cache_tokens, store=store.value)
    excerpt = Excerpt(limit=limit, tokens_per_id=tokens_per_id, max_output_tokens=max_output_tokens)
    show(run_plan(trace, excerpt, settings, deployment, pool_sizes), json, plot)


def _parse_sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not 1 <= len(words) <= MAX_SIZES:
        raise BadParameter(f"give 1 to {MAX_SIZES} sizes, with commas between", param_hint="--sizes")
    if any(word.isdecimal() and 0 < int(word) < 1000 for word in words):  # as in 1,024GiB or 64,128GiB
        raise BadParameter("give each size its own unit, and no comma inside it", param_hint="--sizes")
    return [options.size_of(word, "--sizes") for word in words]
