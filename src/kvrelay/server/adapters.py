"""vLLM's routes that load and unload LoRA adapters."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from kvrelay.errors import RequestError
from kvrelay.frontend.adapters import AdapterExists, AdapterMissing, AdapterSet, LoadingIsOff
from kvrelay.server.fields import Fields
from kvrelay.web.adapters import LOAD_ROUTE, LOADING_IS_OFF, UNLOAD_ROUTE
from kvrelay.web.errors import HttpError
from kvrelay.web.request import QUICK_BYTES, read_body


class UnloadBody(Fields):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False


ADAPTER_BODIES: dict[str, type[BaseModel]] = {LOAD_ROUTE: LoadBody, UNLOAD_ROUTE: UnloadBody}


def adapter_routes(adapters: AdapterSet, model_name: str) -> APIRouter:
    routes = APIRouter()

    @routes.post(LOAD_ROUTE, response_class=PlainTextResponse)
    async def load_lora_adapter(request: Request) -> Response:
        """Loads an adapter from a folder under `lora_root`."""
        body = await read_body(request, LoadBody, QUICK_BYTES)
        if body.lora_name == model_name:
            raise RequestError("lora_name", f"{model_name!r} is the name of the served model")
        with _with_statuses():
            await asyncio.wrap_future(adapters.load(body.lora_name, body.lora_path, replaces=body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @routes.post(UNLOAD_ROUTE, response_class=PlainTextResponse)
    async def unload_lora_adapter(request: Request) -> Response:
        """Unloads an adapter. Requests that are under way end with its weights."""
        body = await read_body(request, UnloadBody, QUICK_BYTES)
        with _with_statuses():
            await asyncio.wrap_future(adapters.unload(body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return routes


@contextmanager
def _with_statuses() -> Iterator[None]:
    try:
        yield
    except LoadingIsOff as error:
        raise HttpError(404, str(error), code=LOADING_IS_OFF) from None
    except AdapterMissing as error:
        raise HttpError(404, str(error), param=error.field, code="lora_not_found") from None
    except AdapterExists as error:
        message = f"{error}; set load_inplace to replace it"
        raise HttpError(400, message, param=error.field, code="lora_already_loaded") from None
