"""What crosses between the engine's process and its client, as MessagePack. Nothing is pickled."""

from array import array
from dataclasses import replace
from typing import Self

import msgspec

from kvrelay.core.adapters import Adapter, LoadRefusal
from kvrelay.core.changes import CacheChanges
from kvrelay.core.request import Failure, Request, Token
from kvrelay.core.stats import Stats
from kvrelay.core.steering import Steered, Steering


class Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Submit(Message, frozen=True):
    """The prompt travels as bytes. As a list, a long one would cost the engine's thread 2 ms to read and to free."""

    request: Request
    prompt: bytes

    @classmethod
    def of(cls, request: Request) -> Self:
        """Raises OverflowError for a token id that is negative or beyond 32 bits."""
        return cls(replace(request, prompt=()), array("I", request.prompt).tobytes())

    def unpack(self) -> Request:
        return replace(self.request, prompt=array("I", self.prompt))


class Steer(Message, frozen=True):
    prefix: Submit
    steering: Steering


class Abort(Message, frozen=True):
    request_id: int


class ReleaseHandoff(Message, frozen=True):
    ticket: str


class ResetCache(Message, frozen=True):
    pass


class FindBusySlots(Message, frozen=True):
    """Each rank that has a scheduler answers."""

    call_id: int


class WriteAdapter(Message, frozen=True):
    """Every rank reads the folder, and answers. Nothing may run on the slot, and no name may lead to it."""

    call_id: int
    slot: int
    path: str


class NameAdapters(Message, frozen=True):
    """All the adapters that later requests can choose."""

    adapters: dict[str, Adapter]


class AdapterAnswer(Message, frozen=True):
    """One rank's."""

    call_id: int
    busy_slots: frozenset[int] = frozenset()
    digest: bytes = b""
    """Of what it has written."""
    refusal: LoadRefusal | None = None


class Stop(Message, frozen=True):
    """Drop every request, store what is computed, and exit."""


class Ready(Message, frozen=True):
    """The engine's first message: what it turned out to be."""

    device: str
    dtype: str
    vocab_size: int
    max_seq_len: int
    tokens_per_block: int
    cache_tokens: int
    cache_bytes: int
    kv_bytes_per_token: int
    weight_bytes: int
    pool: str | None
    """The pool and this server's role in it, in words."""
    adapters: dict[str, Adapter] = msgspec.field(default_factory=dict)
    """Those that it started with."""
    features: tuple[str, ...] = ()
    """What else is switched on, each in a few words."""
    kv_cache_dtype: str = "auto"
    """As the setting spells it: fp8, or the model's dtype."""
    snapshot_bytes: int = 0
    """Of a hybrid model's recurrent state."""


class Update(Message, frozen=True):
    """Outputs, and the figures as they stand after them."""

    tokens: list[Token]
    failures: list[Failure]
    stats: Stats
    answers: list[Steered]
    changes: list[CacheChanges]
    adapter_answers: list[AdapterAnswer]


class Died(Message, frozen=True):
    """The engine's last message, if it failed."""

    message: str
    bad_config: bool


AdapterCommand = FindBusySlots | WriteAdapter | NameAdapters
Command = Submit | Steer | Abort | ReleaseHandoff | ResetCache | AdapterCommand | Stop
Event = Ready | Update | Died

encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_event = msgspec.msgpack.Decoder(Event).decode
