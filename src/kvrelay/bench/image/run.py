"""Times a prompt with a picture cold, on a local hit, and on a hit from another server."""

import base64
import io
import uuid
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image

from kvrelay.bench.client import ServerClient, TimedReply
from kvrelay.bench.conditions import Conditions
from kvrelay.bench.image.report import FirstToken, Report
from kvrelay.bench.progress import progress
from kvrelay.bench.target import ServerPlan, Target, TargetOptions
from kvrelay.errors import KvRelayError

QUESTION = "Which colours are in this picture?"
_ROOM_A_PROMPT_TOKENS = 4096
_PATCHES_A_SIDE = 8
# The second server lends nothing, so that every page it reads lies in another process's memory.
_SERVERS = (ServerPlan("server A"), ServerPlan("server B", lends=False))


def run_image(options: TargetOptions, side_pixels: int, repeats: int) -> Report:
    target = Target(options, cache_tokens=2 * _ROOM_A_PROMPT_TOKENS, pool_tokens=(1 + repeats) * _ROOM_A_PROMPT_TOKENS)
    trials = []
    with progress(2 + repeats) as steps:
        steps.begin("waiting for the servers")
        with target.servers(_SERVERS) as (first, second):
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
    fixed = {"model": model, "max_tokens": 1, "temperature": 0, "cache_salt": uuid.uuid4().hex}
    return {"messages": [{"role": "user", "content": content}], **fixed}


def _picture_url(side_pixels: int, *seed: int) -> str:
    """Colours that blend, so that it compresses about as a photograph does."""
    colours = np.random.default_rng(seed).integers(256, size=(_PATCHES_A_SIDE, _PATCHES_A_SIDE, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((side_pixels, side_pixels)).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
