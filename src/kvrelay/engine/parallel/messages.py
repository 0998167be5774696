"""What passes between rank 0 and the other tensor-parallel ranks, as MessagePack. Nothing is pickled."""

from array import array
from dataclasses import replace
from typing import Any, Protocol, Self

import msgspec

from kvrelay.connector.values import LoadReport, SchedulerOutput
from kvrelay.core.messages import AdapterAnswer, WriteAdapter
from kvrelay.core.request import Source
from kvrelay.core.sampling import SamplingParams
from kvrelay.core.step import Chunk, Draw, StepPlan
from kvrelay.engine.handoff.orders import HandoffOrders
from kvrelay.errors import EngineError

_ANY_DRAW = Draw(SamplingParams(temperature=0), seed=0, generated=0)


class Link(Protocol):
    """Ordered and reliable. Both calls raise `EngineError` once the other end is gone."""

    def send(self, data: bytes) -> None: ...

    def receive(self, wait: float = 0) -> list[bytes]:
        """All that has arrived, after waiting up to `wait` seconds for the first."""
        ...


class Launch(msgspec.Struct, tag=True, frozen=True):
    """Followers are given rank 0's tokens on the device, so of the draws they need only the number."""

    bare: StepPlan
    num_draws: list[int]

    @classmethod
    def of(cls, plan: StepPlan) -> Self:
        bare = StepPlan(tuple(map(_bare, plan.chunks)), plan.copies)
        return cls(bare, [len(chunk.draws) for chunk in plan.chunks])

    def plan(self) -> StepPlan:
        counted = zip(self.bare.chunks, self.num_draws, strict=True)
        return StepPlan(
            tuple([chunk._replace(draws=(_ANY_DRAW,) * count) for chunk, count in counted]), self.bare.copies
        )


class Start(msgspec.Struct, tag=True, frozen=True):
    worker: int
    packed_meta: bytes
    is_scheduler_output: bool

    @classmethod
    def of(cls, worker: int, meta: object) -> Self:
        try:
            return cls(worker, encode(meta), isinstance(meta, SchedulerOutput))
        except (TypeError, NotImplementedError) as error:
            raise EngineError(f"the connector's meta cannot be sent to the other ranks: {error}") from None

    def meta(self, declared: Any) -> Any:
        kind = SchedulerOutput if self.is_scheduler_output else declared
        return msgspec.msgpack.decode(self.packed_meta, type=kind, dec_hook=_to_array)


class StartHandoffs(msgspec.Struct, tag=True, frozen=True):
    worker: int
    orders: HandoffOrders


class WaitForSave(msgspec.Struct, tag=True, frozen=True):
    worker: int


class TrimLoad(msgspec.Struct, tag=True, frozen=True):
    worker: int
    reservation_id: int
    at_least: int
    max_tokens: int


class EncodeImage(msgspec.Struct, tag=True, frozen=True):
    key: tuple[int, int]
    data: bytes
    first: int


class DropImage(msgspec.Struct, tag=True, frozen=True):
    key: tuple[int, int]


class Report(msgspec.Struct, frozen=True, array_like=True):
    reservation_id: int
    arrived: dict[int, list[int]]
    sources: dict[int, Source]
    unsafe_pages: list[int]
    was_skipped: bool

    @classmethod
    def of(cls, report: LoadReport) -> Self:
        arrived = {group: list(blocks) for group, blocks in report.arrived.items()}
        return cls(report.reservation_id, arrived, dict(report.sources), list(report.unsafe_pages), report.was_skipped)

    def as_load_report(self) -> LoadReport:
        return LoadReport(self.reservation_id, self.arrived, self.sources, self.unsafe_pages, self.was_skipped)


class News(msgspec.Struct, tag=True, frozen=True):
    """Of one worker of one follower."""

    worker: int
    floors: dict[int, int]
    """The answers to `TrimLoad`, by reservation."""
    reports: list[Report]
    finished: list[int]
    num_pending_saves: int
    is_healthy: bool
    stats: dict[str, float]


def _bare(chunk: Chunk) -> Chunk:
    """An image's file has gone ahead, to be encoded."""
    return chunk._replace(draws=(), images=chunk.images and tuple(replace(image, data=b"") for image in chunk.images))


def _from_array(value: object) -> bytes:
    if not isinstance(value, array):
        raise NotImplementedError(f"it holds a {type(value).__name__}")
    return value.tobytes()


def _to_array(kind: type, value: Any) -> object:
    if kind is not array:
        raise NotImplementedError(f"cannot rebuild a {kind}")
    return array("i", value)


Order = Launch | Start | StartHandoffs | WaitForSave | TrimLoad | EncodeImage | DropImage | WriteAdapter

encode = msgspec.msgpack.Encoder(enc_hook=_from_array).encode
decode_order = msgspec.msgpack.Decoder(Order, dec_hook=_to_array).decode
decode_news = msgspec.msgpack.Decoder(News | AdapterAnswer).decode
