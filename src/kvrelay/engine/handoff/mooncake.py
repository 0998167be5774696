"""Pages travel by Mooncake's transfer engine. Asking for them takes a short TCP connection, with signed messages."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

import msgspec

from kvrelay.config.settings import CacheTransceiverConfig
from kvrelay.core.tickets import SIGNATURE_BYTES, Endpoint, Signer
from kvrelay.engine.handoff.transport import Copy, Holder, Staged, TransportError
from kvrelay.errors import ConfigError
from kvrelay.pool.stores.mooncake.client_config import devices_for
from kvrelay.pool.stores.mooncake.library import import_engine, quieten
from kvrelay.pool.stores.mooncake.listeners import bind_to_interface, interface_of, listening_only_on

_MAX_MESSAGE_BYTES = 1 << 16
_MAX_CONNECTIONS = 256
_ASK_SECONDS = 2.0
_CONNECTION_SECONDS = 15.0
_ASKING = b"ask 1"
_FAULTS = (OSError, EOFError, ValueError)
"""Timeouts, short reads and bad messages are all among these."""


class _Ask(msgspec.Struct, frozen=True, array_like=True):
    claim_id: bytes
    keys: Sequence[str]
    """With none, it asks for the release."""


class MooncakeTransport:
    def __init__(self, config: CacheTransceiverConfig, host: str, signer: Signer) -> None:
        self._host, self._signer = host, signer
        self._num_connections = 0
        devices = devices_for(config.protocol, config.device_name)
        interface = interface_of(host)
        self._engine = import_engine().TransferEngine()
        quieten()
        try:
            with listening_only_on(interface):
                if (code := self._engine.initialize(host, "P2PHANDSHAKE", config.protocol, devices)) != 0:
                    raise ConfigError(
                        f"Mooncake's transfer engine cannot start on {host} over {config.protocol} (error {code})"
                    )
        except BaseException:
            del self._engine  # which closes its ports, even while the error is kept
            raise
        self._name = f"{host}:{self._engine.get_rpc_port()}"

    def register(self, address: int, size: int) -> None:
        if (code := self._engine.register_memory(address, size)) != 0:
            raise ConfigError(f"Mooncake's transfer engine cannot register {size} bytes (error {code})")

    def read(self, peer: str, copies: Sequence[Copy]) -> bool:
        remote, local, sizes = map(list, zip(*copies, strict=True))
        return bool(self._engine.batch_transfer_sync_read(peer, local, remote, sizes) == 0)

    @asynccontextmanager
    async def stage(self, sender: Endpoint, claim_id: bytes, keys: Sequence[str]) -> AsyncIterator[Staged]:
        try:
            reader, writer = await asyncio.open_connection(*sender)
            with closing(writer):
                asked = self._send(writer, _ASKING, _Ask(claim_id, keys))
                answer = self._signer.open(asked, await _receive(reader))
                yield msgspec.msgpack.decode(answer, type=Staged)
        except _FAULTS as error:
            raise TransportError(f"{sender.host}:{sender.port}: {error!r}") from None

    async def release(self, sender: Endpoint, claim_id: bytes) -> None:
        async with self.stage(sender, claim_id, ()):
            pass

    async def listen(self, holder: Holder) -> Endpoint:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._num_connections += 1
            with closing(writer), suppress(*_FAULTS, asyncio.CancelledError):
                if self._num_connections <= _MAX_CONNECTIONS:
                    await asyncio.wait_for(self._answer(holder, reader, writer), _CONNECTION_SECONDS)
            self._num_connections -= 1

        try:
            self._server = await asyncio.start_server(serve, self._host, 0, start_serving=False)
            for listener in self._server.sockets:  # an address alone can be reached through any interface
                bind_to_interface(listener, interface_of(listener.getsockname()[0]))
            await self._server.start_serving()
        except OSError as error:
            raise ConfigError(f"cannot listen for hand-offs on {self._host}: {error.strerror}") from None
        return Endpoint(*self._server.sockets[0].getsockname()[:2])

    async def _answer(self, holder: Holder, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        sealed = await asyncio.wait_for(_receive(reader), _ASK_SECONDS)
        ask, asked = msgspec.msgpack.decode(self._signer.open(_ASKING, sealed), type=_Ask), sealed[:SIGNATURE_BYTES]
        if not ask.keys:
            holder.release(ask.claim_id)
            self._send(writer, asked, Staged(self._name, []))
            return
        async with holder.stage(ask.claim_id, ask.keys) as addresses:
            self._send(writer, asked, Staged(self._name, addresses))
            await reader.read(1)  # the other side hangs up when it has read them

    def _send(self, writer: asyncio.StreamWriter, purpose: bytes, message: object) -> bytes:
        """Gives the signature, which is the purpose of the answer, so that no answer fits another question."""
        sealed = self._signer.seal(purpose, msgspec.msgpack.encode(message))
        writer.write(len(sealed).to_bytes(4, "little") + sealed)
        return sealed[:SIGNATURE_BYTES]


async def _receive(reader: asyncio.StreamReader) -> bytes:
    size = int.from_bytes(await reader.readexactly(4), "little")
    if size > _MAX_MESSAGE_BYTES:
        raise ValueError(f"a message of {size} bytes")
    return await reader.readexactly(size)
