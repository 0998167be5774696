"""Loads and unloads adapters on every server, and remembers which names have changed their weights."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from kvrelay.router.backend import Backend, ServerFault, no_server
from kvrelay.router.call import Call
from kvrelay.router.reply import read_text
from kvrelay.web.adapters import LOAD_ROUTE, LOADING_IS_OFF
from kvrelay.web.errors import HttpError

MAX_NAMES = 1024
_MAX_NAME_CHARS = 1024


class FleetAdapters:
    def __init__(self) -> None:
        self._versions: OrderedDict[str, int] = OrderedDict()
        self._next_version = itertools.count(1)

    def versioned(self, call: Call) -> Call:
        """So that what servers hold under a name's old weights does not count as a hit."""
        model = call.fields.get("model")
        version = self._versions.get(model) if isinstance(model, str) else None
        return replace(call, adapter_version=version) if version else call

    async def change(self, backends: Sequence[Backend], call: Call) -> str:
        """Even a server that seems to be down is asked, since it may come back with the adapters that it had."""
        results = await asyncio.gather(*(_ask(backend, call) for backend in backends))
        replies = [each for each in results if isinstance(each, str)]
        errors = [each for each in results if isinstance(each, HttpError)]
        if not replies and not any(isinstance(error, ServerFault) for error in errors):
            raise max(errors, key=lambda error: not _is_absent(error), default=no_server())
        self._note_change(call.fields.get("lora_name"))
        is_load = call.path == LOAD_ROUTE
        if failures := [error for error in errors if is_load or not _is_absent(error)]:
            verb, advice = ("load", "repeat the call with load_inplace") if is_load else ("unload", "repeat the call")
            counts = f"{len(failures)} of {len(backends)} servers did not {verb} the adapter, and {len(replies)} did"
            raise HttpError(503, f"{counts}: {failures[0]}. Once that is mended, {advice}", code="lora_incomplete")
        return replies[0]

    def _note_change(self, name: object) -> None:
        if isinstance(name, str) and len(name) <= _MAX_NAME_CHARS:
            self._versions[name] = next(self._next_version)
            self._versions.move_to_end(name)
            if len(self._versions) > MAX_NAMES:
                self._versions.popitem(last=False)


async def _ask(backend: Backend, call: Call) -> str | HttpError:
    try:
        async with await backend.wait_for(backend.send(call)) as response:
            return await read_text(backend, response)
    except HttpError as error:
        return error


def _is_absent(error: HttpError) -> bool:
    return error.status == 404 and error.code != LOADING_IS_OFF
