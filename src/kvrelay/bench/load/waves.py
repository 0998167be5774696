"""A wave is a batch of requests that are sent at once, to time the decode step and set it against its floor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kvrelay.bench.client import ServerClient
from kvrelay.bench.load.driver import Call, Driver
from kvrelay.bench.load.figures import DecodeStep, timed_chunks
from kvrelay.bench.load.mixes import mix_fields
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.bench.target import Conditions, Target
from kvrelay.errors import KvRelayError

_STEPS_A_REQUEST = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Wave:
    mix: str
    batch: int
    decode: DecodeStep | None
    """None if its streams never all decoded at once."""
    step_over_greedy: float | None = None
    hit_rate: float | None
    num_steps: int
    """Those that were timed."""
    first_timed: list[int]
    """Of each reply, the token that the first of those steps gave."""
    replies: list[bytes]
    """Their token ids, as int32."""

    @classmethod
    def run(cls, driver: Driver, prompts: Tokens, mix: str, output_tokens: int) -> Self:
        """It ends when the last reply to begin has `output_tokens`. The others go on until then."""
        server, (batch, length) = driver.servers[0], prompts.shape
        room = min(server.card.get("max_model_len") or 0, server.engine.get("cache_tokens", math.inf) / batch)
        longest = max(output_tokens, min(output_tokens + lead_tokens(batch), int(room) - length - server.block_tokens))
        calls = [Call((each,), longest, fields=mix_fields(mix, n, longest)) for n, each in enumerate(prompts)]
        computed_before = _computed_tokens(server)
        exchanges = driver.run_at_once(calls, output_tokens)
        timed = timed_chunks(exchanges)
        return cls(
            mix=mix,
            batch=batch,
            decode=DecodeStep.of(exchanges),
            hit_rate=1 - (_computed_tokens(server) - computed_before) / prompts.size if server.engine else None,
            num_steps=min(map(len, timed)),
            first_timed=[chunks.start for chunks in timed],
            replies=[np.array(each.reply.token_ids, np.int32).tobytes() for each in exchanges],
        )

    @property
    def reply_tokens(self) -> Tokens:
        """As [batch, tokens], with zeros behind the shorter replies."""
        if not (size := max(map(len, self.replies))):
            raise KvRelayError("the floor of a mixture of experts needs a server that supports return_token_ids")
        return np.stack([np.frombuffer(reply.ljust(size, b"\0"), np.int32) for reply in self.replies])


def lead_tokens(batch: int) -> int:
    """The most that a reply may get ahead while the server takes in the rest of its wave."""
    return _STEPS_A_REQUEST * (batch - 1)


def _computed_tokens(server: ServerClient) -> float:
    return server.metrics()["prompt_tokens_computed_total"] if server.engine else 0


def wave_prompts(prompts: Prompts, batch: int, length: int) -> Tokens:
    """As [batch, length]. A smaller batch has the first prompts of a larger one."""
    return np.stack([prompts.tokens(length, "decode", number) for number in range(batch)])


def with_floors(waves: Sequence[Wave], prompts: Tokens, target: Target, conditions: Conditions) -> list[Wave]:
    """A mixture of experts is loaded onto the device, to see which experts the timed steps touched."""
    from kvrelay.bench import hardware, routing  # they import torch

    model, dtype, device = target.options.model, conditions.dtype, conditions.device
    floor = hardware.DecodeFloor.measure(model, dtype, device, conditions.kv_cache_dtype, target.settings.quantization)
    timed = {number: wave for number, wave in enumerate(waves) if wave.decode and wave.num_steps}
    experts = {}
    if floor.bytes_an_expert and timed:
        # Eager attention, since torch's own has no sinks.
        module = hardware.load_module(model, dtype, device, target.settings.load_format, "eager")
        routes = routing.route_replies(module, prompts, [wave.reply_tokens for wave in timed.values()])
        for (number, wave), route in zip(timed.items(), routes, strict=True):
            experts[number] = routing.distinct_experts(route, [first - 1 for first in wave.first_timed], wave.num_steps)

    def against_floor(wave: Wave, touched: float | None) -> Wave:
        if not (wave.decode and wave.num_steps):
            return wave
        floor_s = floor.seconds(wave.decode.context_tokens, wave.batch, touched)
        return replace(wave, decode=replace(wave.decode.against(floor_s), experts_touched=touched))

    return [against_floor(wave, experts.get(number)) for number, wave in enumerate(waves)]
