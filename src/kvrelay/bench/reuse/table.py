"""The reuse benchmark's figures, as tables."""

from rich.console import Console

from kvrelay.bench.reuse.report import Report
from kvrelay.bench.tables import Lines, count, ms, ratio, table

_FIRST_TOKEN: Lines = {
    "cold": ("cold_s", ms),
    "local hit": ("local_hit_s", ms),
    "hit from the other server": ("remote_hit_s", ms),
    "copy floor": ("copy_floor_s", ms),
    "one-pass prefill": ("prefill_floor_s", ms),
    "tokens cached, local": ("local_cached_tokens", count),
    "tokens cached, other server": ("remote_cached_tokens", count),
    "cold / other server": ("cold_over_remote_hit", ratio),
    "other server / copy floor": ("remote_hit_over_copy_floor", ratio),
    "cold / one-pass prefill": ("cold_over_prefill_floor", ratio),
}
_STREAM: Lines = {
    "usual gap": ("usual_gap_s", ms),
    "mean gap during the hit": ("mean_gap_s", ms),
    "worst gap while it loads": ("worst_loading_gap_s", ms),
    "worst gap, with its own step": ("worst_gap_s", ms),
    "mean / usual": ("mean_over_usual", ratio),
    "worst while it loads / usual": ("worst_loading_over_usual", ratio),
    "worst / usual": ("worst_over_usual", ratio),
}
_DECODE: Lines = {
    "a token": ("token_s", ms),
    "memory floor": ("memory_floor_s", ms),
    "a token / memory floor": ("token_over_memory_floor", ratio),
}


def print_report(report: Report) -> None:
    console = Console()
    console.out(report.caption, highlight=False)
    lengths, contexts = [count(row.tokens) for row in report.rows], [count(d.context_tokens) for d in report.decode]
    console.print(table("First token, by prompt length", lengths, report.rows, _FIRST_TOKEN))
    console.print(table("A stream on the other server", lengths, [row.stream for row in report.rows], _STREAM))
    console.print(table("Decode at batch 1, by context", contexts, report.decode, _DECODE))
