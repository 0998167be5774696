"""`kvrelay bench image`: times a prompt with a picture cold, on a local hit, and on a hit from another server."""

import base64
import io
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any, Self

import numpy as np
from PIL import Image
from rich.table import Table

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.bench.output import Lines, count, ms, plot, progress, ratio, table
from kvrelay.bench.target import WRITER_AND_READER, Conditions, Target, TargetOptions
from kvrelay.errors import KvRelayError

_LINES: Lines = {
    "first token": ("median_s", ms),
    "tokens cached": ("cached_tokens", count),
    "cold / this": ("cold_over_this", ratio),
}
QUESTION = "Which colours are in this picture?"
_ROOM_A_PROMPT_TOKENS = 4096
_PATCHES_A_SIDE = 8


@dataclass(frozen=True, slots=True)
class FirstToken:
    median_s: float
    cold_over_this: float
    cached_tokens: int
    """The least of any run."""
    runs_s: list[float]

    @classmethod
    def of(cls, replies: Sequence[TimedReply], cold: Sequence[TimedReply]) -> Self:
        runs_s, cold_s = [each.first_token_s for each in replies], median(each.first_token_s for each in cold)
        return cls(median(runs_s), cold_s / median(runs_s), min(each.cached_tokens for each in replies), runs_s)


@dataclass(frozen=True, slots=True, kw_only=True)
class Report(Conditions):
    side_pixels: int
    prompt_tokens: int
    cold: FirstToken
    local_hit: FirstToken
    remote_hit: FirstToken

    @property
    def caption(self) -> str:
        prompt = f"a picture {self.side_pixels} pixels square, in a prompt of {self.prompt_tokens:,} tokens"
        return f"{self.in_words}\n{prompt}; medians of {len(self.cold.runs_s)}"

    @property
    def columns(self) -> dict[str, FirstToken]:
        return {"cold": self.cold, "local hit": self.local_hit, "hit from the other server": self.remote_hit}

    def tables(self) -> list[Table]:
        return [table("", self.columns, list(self.columns.values()), _LINES)]

    def save_plot(self, path: Path) -> None:
        with plot(path, width_inches=8) as figure:
            axes = figure.subplots()
            bars = axes.bar(list(self.columns), [1000 * each.median_s for each in self.columns.values()])
            axes.bar_label(bars, fmt="{:,.0f}")
            axes.set_title(self.caption, fontsize="medium", parse_math=False)
            axes.set_ylabel("first token (ms)")


def run_image(options: TargetOptions, side_pixels: int, repeats: int) -> Report:
    target = Target(options, cache_tokens=2 * _ROOM_A_PROMPT_TOKENS, pool_tokens=(1 + repeats) * _ROOM_A_PROMPT_TOKENS)
    trials = []
    with progress(2 + repeats) as steps:
        steps.begin("waiting for the servers")
        with target.servers(WRITER_AND_READER) as (first, second):
            for number in range(1 + repeats):
                steps.begin(f"run {number} of {repeats}" if number else "warming up")
                trials.append(_trial(first, second, _picture_url(side_pixels, options.seed, number), options))
    cold, local, remote = zip(*trials[1:], strict=True)
    return Report(
        **asdict(Conditions.of(target, first.card)),
        side_pixels=side_pixels,
        prompt_tokens=cold[0].usage["prompt_tokens"],
        cold=FirstToken.of(cold, cold),
        local_hit=FirstToken.of(local, cold),
        remote_hit=FirstToken.of(remote, cold),
    )


def _trial(first: ServerClient, second: ServerClient, url: str, options: TargetOptions) -> list[TimedReply]:
    fields = _chat(first.card["id"], url)
    replies = []
    for server in (first, first, second):
        replies.append(server.stream(**fields))
        server.wait_for_saves()
    cold, _, remote = replies
    if cold.cached_tokens or (options.direct_reads and not remote.cached_from("pool")):
        raise KvRelayError(
            f"not a cold run and then a hit from the pool: the usage was {cold.usage}, then {remote.usage}"
        )
    return replies


def _chat(model: str, url: str) -> dict[str, Any]:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    return {"model": model, "messages": messages, "max_tokens": 1, "cache_salt": uuid.uuid4().hex}


def _picture_url(side_pixels: int, *seed: int) -> str:
    """Colours that blend, so that it compresses about as a photograph does."""
    colours = np.random.default_rng(seed).integers(256, size=(_PATCHES_A_SIDE, _PATCHES_A_SIDE, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((side_pixels, side_pixels)).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
