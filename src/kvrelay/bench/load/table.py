"""The figures of a benchmark under load, as a table."""

from rich.console import Console

from kvrelay.bench.load.report import Report
from kvrelay.bench.tables import Lines, count, ms, percent, table


def _spread(label: str, path: str, *percentiles: int) -> Lines:
    return {f"{label}, p{each}": (f"{path}.p{each}_s", ms) for each in percentiles}


_LINES: Lines = {
    "cache of a server, tokens": ("cache_tokens", count),
    "requests": ("speed.requests", count),
    "time": ("speed.seconds", "{:,.1f} s".format),
    "requests/s": ("speed.requests_per_s", "{:,.2f}".format),
    "prompt tokens/s": ("speed.prompt_tokens_per_s", count),
    "output tokens/s": ("speed.output_tokens_per_s", count),
    "throughput / first column": ("throughput_over_first", "{:,.3f}x".format),
    **_spread("first token", "speed.first_token", 50, 90, 99),
    **_spread("first token of a follow-up", "speed.follow_up_first_token", 50, 99),
    **_spread("token gap", "speed.token_gap", 50, 90, 99),
    **_spread("token gap of the streams", "streams.token_gap", 50, 90, 99),
    "token gap of the streams, worst": ("streams.worst_gap_s", ms),
    "tokens/s of the streams": ("streams.tokens_per_s", count),
    "prompt tokens computed again": ("computed_again_share", percent),
    "draft tokens accepted": ("drafts.acceptance", percent),
    "output that came from drafts": ("drafts.share_of_output", percent),
    **_spread("sent late", "speed.sent_late", 99),
    "hit rate": ("hits.rate", percent),
    **{f"  from {name}": (f"hits.rate_by_source.{name}", percent) for name in ("device", "host", "disk", "pool")},
    "ideal hit rate": ("hits.ideal_rate", percent),
    "hit rate / ideal": ("hits.rate_over_ideal", percent),
    "follow-ups that were hot": ("hits.hot_share", percent),
    "preemptions": ("counters.preemptions_total", count),
    "computed pages saved": ("saved_share", percent),
    "pages shed": ("counters.pool_pages_shed_total", count),
    "pages that the pool refused": ("counters.pool_save_failures_total", count),
    "saves ended after": ("drain_s", ms),
    "decode step": ("decode.step_s", ms),
    "  mean": ("decode.mean_step_s", ms),
    "  at batch": ("decode.batch", count),
    "  with context": ("decode.context_tokens", count),
    "memory floor": ("decode.memory_floor_s", ms),
    "decode step / memory floor": ("decode.step_over_memory_floor", "{:,.2f}x".format),
}


def print_report(report: Report) -> None:
    console = Console()
    console.out(report.caption, highlight=False)
    console.print(table("", (run.label for run in report.runs), report.runs, _LINES))
