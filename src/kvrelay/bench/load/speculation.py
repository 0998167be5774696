"""`kvrelay bench speculation`: the same chats on a server that drafts tokens and on one that does not."""

import logging
from dataclasses import asdict, dataclass
from importlib.resources import files

import numpy as np

from kvrelay.bench.client import RefusedError, ServerClient
from kvrelay.bench.load.driver import Call, Driver, FixedCalls
from kvrelay.bench.load.measure import STEPS_A_RUN, measure, require_context
from kvrelay.bench.load.report import Report, Run, compare
from kvrelay.bench.output import Steps, progress
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.bench.target import Conditions, ServerPlan, Target, TargetOptions
from kvrelay.errors import ConfigError

log = logging.getLogger(__name__)

_TYPICAL_PROMPT_TOKENS = 64
_ROOM_A_PROMPT_TOKENS = 512
"""For the longest chat in any template, its drafts, and rounding up to whole blocks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chats:
    requests: int
    output_tokens: int
    """The most. A chat's reply ends where the model ends it, as what follows the end is unlike real text."""
    concurrency: int


def run_speculation(options: TargetOptions, load: Chats) -> Report:
    target = Target(
        options, cache_tokens=load.concurrency * (load.output_tokens + _ROOM_A_PROMPT_TOKENS), pool_tokens=None
    )
    speculation = None if options.urls else target.settings.speculative_config
    if not (options.urls or speculation):
        raise ConfigError("give --draft, --mtp, or a --config with speculative_config")
    labels, runs = options.urls or ["speculation off", "speculation on"], []
    with progress(len(labels) * (1 + STEPS_A_RUN)) as steps:
        for number, label in enumerate(labels):  # one after another, so that each has the whole device
            steps.begin(f"{label}: waiting for the server")
            plan = ServerPlan(label, pooled=False, sections={"speculative_config": speculation if number else None})
            with target.servers([plan]) as servers:
                server = servers[number if options.urls else 0]
                chats = _tokenize_chats(server)
                runs.append(_run(label, server, target.prompts(server), chats, load, steps))
    workload = {"prompts": "chats" if chats else "random ids", **asdict(load), **dict(speculation or ())}
    return compare(Conditions.of(target, server.card, pooled=bool(options.urls)), workload, runs)


def _tokenize_chats(server: ServerClient) -> list[Tokens]:
    """Empty for a model that cannot chat."""
    questions = files(__package__).joinpath("chat_prompts.txt").read_text(encoding="utf-8").splitlines()
    try:
        return [np.array(server.tokenize_chat(question), dtype=np.int32) for question in questions]
    except RefusedError as error:
        log.warning("sending random token ids, on which acceptance means little, since %s", error)
        return []


def _run(label: str, server: ServerClient, prompts: Prompts, chats: list[Tokens], load: Chats, steps: Steps) -> Run:
    texts = chats or [prompts.tokens(_TYPICAL_PROMPT_TOKENS, "chat", number) for number in range(load.requests)]
    require_context([server], max(map(len, texts)) + load.output_tokens)
    calls = (
        Call((texts[n % len(texts)],), load.output_tokens, may_end_early=bool(chats)) for n in range(load.requests)
    )
    return measure(label, Driver([server], prompts, load.concurrency), FixedCalls(calls), _TYPICAL_PROMPT_TOKENS, steps)
