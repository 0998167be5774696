"""Steering calls that concern every server, since any may have the pages, the pin or the conversation."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from kvrelay.router.backend import Backend, ServerFault, no_server
from kvrelay.router.body import Json
from kvrelay.router.call import Call
from kvrelay.router.fleet import Fleet, exchange
from kvrelay.router.reply import object_at, parse
from kvrelay.web.errors import UNKNOWN_CONVERSATION, HttpError
from kvrelay.web.responder import Writer


async def steer(backends: Sequence[Backend], computing: Fleet, call: Call, writer: Writer) -> None:
    """A prefetch or a pin goes where its prompt would be computed, since that server may still be saving it."""
    if to_all := {"/cache/lookup": _look_up, "/cache/release": _release, "/cache/delete": _delete}.get(call.path):
        await writer.json(await to_all(backends, call))
    elif call.fields.get("conversation_id") is not None:
        await writer.json(await _ask_in_turn(await _longest_first(backends, call), call))
    else:
        await computing.relay(call, writer)


async def _longest_first(backends: Sequence[Backend], call: Call) -> list[Backend]:
    """Of the servers that a conversation has visited, the one with its latest turn knows the most tokens."""
    up, lookup = [each for each in backends if each.is_up], replace(call, path="/cache/lookup")
    answers = dict(zip(up, await asyncio.gather(*(_ask(each, lookup) for each in up)), strict=True))
    lengths = {each: answer["prompt_tokens"] for each, answer in answers.items() if isinstance(answer, dict)}
    return sorted(up, key=lambda each: -lengths.get(each, 0))


async def _ask_in_turn(backends: Sequence[Backend], call: Call) -> Json:
    """The answer of the first server that knows the call's conversation."""
    errors = []
    for backend in backends:
        if not isinstance(answer := await _ask(backend, call), HttpError):
            return answer
        if answer.code != UNKNOWN_CONVERSATION and not isinstance(answer, ServerFault):
            raise answer
        errors.append(answer)
    raise _worst(errors)


async def _look_up(backends: Sequence[Backend], call: Call) -> Json:
    """The answer of the server that has the most."""
    answers, errors = await _ask_all([each for each in backends if each.is_up], call)
    if not answers:
        raise _worst(errors)
    return max(answers, key=lambda each: (each["cached_tokens"], object_at(each, "cached_tokens_by_source")["device"]))


async def _release(backends: Sequence[Backend], call: Call) -> Json:
    answers = await _done_by_all([each for each in backends if each.is_up], call, "release the pin")
    return {"released_pages": sum(each["released_pages"] for each in answers)}


async def _delete(backends: Sequence[Backend], call: Call) -> Json:
    """Even a server that seems to be down must do it, since it may come back with its cache."""
    answers = await _done_by_all(backends, call, "delete the pages")
    notes = dict.fromkeys(note for each in answers for note in each["notes"])
    return {"deleted_pages": sum(each["deleted_pages"] for each in answers), "notes": list(notes)}


async def _done_by_all(backends: Sequence[Backend], call: Call, what: str) -> list[Json]:
    """All but those that do not know the call's conversation."""
    answers, errors = await _ask_all(backends, call)
    failures = [error for error in errors if error.code != UNKNOWN_CONVERSATION]
    if not answers and not any(isinstance(error, ServerFault) for error in errors):
        raise _worst(errors)
    if failures:
        raise HttpError(503, f"{len(failures)} of {len(backends)} servers did not {what}: {_worst(failures)}")
    return answers


async def _ask_all(backends: Sequence[Backend], call: Call) -> tuple[list[Json], list[HttpError]]:
    results = await asyncio.gather(*(_ask(backend, call) for backend in backends))
    errors = [each for each in results if isinstance(each, HttpError)]
    return [each for each in results if not isinstance(each, HttpError)], errors


async def _ask(backend: Backend, call: Call) -> Json | HttpError:
    try:
        async with exchange(backend, call) as reply:
            return parse(reply.first.data)
    except HttpError as error:
        return error


def _worst(errors: list[HttpError]) -> HttpError:
    return max(errors, key=lambda error: error.code != UNKNOWN_CONVERSATION, default=no_server())
