"""Loads and unloads adapters by OpenEngine's rules."""

import asyncio
from pathlib import Path

from openengine.v1 import lora_pb2

from kvrelay.errors import RequestError
from kvrelay.frontend.adapters import AdapterExists, Loaded
from kvrelay.server.grpc.served import Served

FIELD_NAMES = {"lora_path": "source_path"}


async def load(served: Served, asked: lora_pb2.LoraAdapter) -> lora_pb2.LoadLoraResponse:
    """To load the same id, name and path again does nothing."""
    adapters = served.frontend.adapters
    adapters.require_root()
    if asked.lora_id <= 0:
        raise RequestError("lora_id", "it must be positive")
    if not Path(asked.source_path).is_absolute():
        raise RequestError("source_path", "it must be absolute")
    if asked.lora_name == served.model_name:
        raise AdapterExists("lora_name", "it is the name of the served model")
    try:
        await asyncio.wrap_future(adapters.load(asked.lora_name, asked.source_path, id=asked.lora_id))
    except AdapterExists:
        if asked not in map(describe, adapters.current.values()):
            raise
        return lora_pb2.LoadLoraResponse(adapter=asked, already_loaded=True)
    return lora_pb2.LoadLoraResponse(adapter=asked)


async def unload(served: Served, name: str) -> lora_pb2.UnloadLoraResponse:
    loaded = await asyncio.wrap_future(served.frontend.adapters.unload(name))
    return lora_pb2.UnloadLoraResponse(adapter=describe(loaded))


def describe(loaded: Loaded) -> lora_pb2.LoraAdapter:
    return lora_pb2.LoraAdapter(lora_id=loaded.id, lora_name=loaded.name, source_path=loaded.path)
