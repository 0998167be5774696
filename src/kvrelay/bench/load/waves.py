"""A wave is a batch of requests that are sent at once, to time the decode step and set it against its floor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kvrelay.bench.load.driver import Call, Driver
from kvrelay.bench.load.figures import DecodeStep, timed_chunks
from kvrelay.bench.load.mixes import mix_fields
from kvrelay.bench.prompts import Prompts, Tokens
from kvrelay.bench.target import Conditions, Target
from kvrelay.errors import KvRelayError


@dataclass(frozen=True, slots=True, kw_only=True)
class Wave:
    mix: str
    batch: int
    decode: DecodeStep | None
    """None if its streams never all decoded at once."""
    step_over_greedy: float | None = None
    hit_rate: float
    num_steps: int
    """Those that were timed."""
    first_timed: list[int]
    """Of each reply, the token that the first of those steps gave."""
    replies: bytes
    """Their token ids, as int32."""

    @classmethod
    def run(cls, driver: Driver, prompts: Tokens, mix: str, output_tokens: int) -> Self:
        calls = [
            Call((each,), output_tokens, fields=mix_fields(mix, n, output_tokens)) for n, each in enumerate(prompts)
        ]
        exchanges = driver.run_at_once(calls)
        timed = timed_chunks(exchanges)
        return cls(
            mix=mix,
            batch=len(prompts),
            decode=DecodeStep.of(exchanges),
            hit_rate=sum(each.reply.cached_tokens for each in exchanges) / prompts.size,
            num_steps=min(map(len, timed)),
            first_timed=[chunks.start for chunks in timed],
            replies=np.array([token for each in exchanges for token in each.reply.token_ids], np.int32).tobytes(),
        )

    @property
    def reply_tokens(self) -> Tokens:
        if not self.replies:
            raise KvRelayError("the floor of a mixture of experts needs a server that supports return_token_ids")
        return np.frombuffer(self.replies, np.int32).reshape(self.batch, -1)


def wave_prompts(prompts: Prompts, batch: int, length: int) -> Tokens:
    """As [batch, length]. A smaller batch has the first prompts of a larger one."""
    return np.stack([prompts.tokens(length, "decode", number) for number in range(batch)])


def with_floors(waves: Sequence[Wave], prompts: Tokens, target: Target, conditions: Conditions) -> list[Wave]:
    """A mixture of experts is loaded onto the device, to see which experts the timed steps touched."""
    from kvrelay.bench import hardware, routing  # they import torch

    model, dtype, device = target.options.model, conditions.dtype, conditions.device
    floor = hardware.DecodeFloor.measure(model, dtype, device)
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
